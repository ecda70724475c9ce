"""What an output file needs around its weights to load where its inputs did: Lightning's settings, Keras's config.

It comes from the base if that has it, and else from what most clients say. It is only ever data.
"""

import json
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from fedmeld.errors import ModelError, each, listing, warn
from fedmeld.files.disk import Spool
from fedmeld.files.formats import keras, torch
from fedmeld.files.formats.limits import parse_json
from fedmeld.files.formats.numpy import check_single
from fedmeld.files.models import KERAS, NPY, TORCH, WEIGHTS_H5, Opened, Write, blaming_damage, format_of
from fedmeld.models.containers import Model, flatten, form_of, rebuild
from fedmeld.models.roles import Declared, roles_of
from fedmeld.models.tensors import as_tensor, is_torch, read_whole, same_values

type Notes = dict[Any, Any]

_LIGHTNING = "pytorch-lightning_version"
_SETTINGS = "hyper_parameters", "datamodule_hyper_parameters"
_NAMES_CODE = "_instantiator", "_class_path", "hparams_type", "datamodule_hparams_type"
_PROGRESS = "epoch", "global_step", _LIGHTNING
_KERAS_CODE = re.compile(r'"(__lambda__|TorchModuleWrapper|TFSMLayer)"')
# These differ between honest sites, and what the weights compute does not depend on them.
_INCIDENTAL = re.compile(r"shared_object_id|compile_config|build_config|seed|trainable|.*_(initializer|regularizer)")


def writer_for(
    path: Path,
    names: Sequence[str],
    given: Sequence[Model],
    opened: Sequence[Opened | None],
    labels: Sequence[str | None],
) -> Write:
    """How to write a file with these tensors. The base comes last among the models, with None for a label."""
    kind = format_of(path)
    if kind is NPY:
        check_single(len(names))
    if kind in (KERAS, WEIGHTS_H5):
        keras.check_names(names)
    if kind is KERAS:
        return partial(keras.write_keras, others=_agreed_members(_of_each(_members, opened, labels)))
    if kind is not TORCH:
        return kind.write
    suffixes = {".ckpt", *(model.files[0].path.suffix.lower() for model in opened if model)}
    said = _of_each(_lightning_notes, opened, labels) if path.suffix.lower() in suffixes else {}
    wrap = partial(_wrapped, _agreed_notes(list(said.values())))
    return lambda target, model, _: torch.write(target, _tied(model, given), {}, wrap)


def _tied(model: Model, given: Sequence[Model]) -> Model:
    """With one tensor under several names wherever its inputs had that, and the merged values agree."""
    flat = flatten(model)
    tensors = dict(zip(flat.names, flat.tensors, strict=True))
    like = next((other for other in map(flatten, given) if other.names == flat.names), flat)
    for name, first in roles_of(like, Declared(), find_masks=False).ties:
        if tensors[name].dtype == tensors[first].dtype and same_values(tensors[name], tensors[first]):
            tensors[name] = tensors[first]
    return rebuild(form_of(model), tensors.values())  # type: ignore[arg-type]


def _of_each(
    read: Callable[[Opened, bool], Notes], models: Sequence[Opened | None], labels: Sequence[str | None]
) -> dict[str | None, Notes]:
    """What the base says, or else each client that says anything. `read` is told whether it has the base."""

    def guarded(place: int) -> Notes:
        if (model := models[place]) is None:
            return {}
        with blaming_damage(model.format):
            return read(model, labels[place] is None)

    said = dict(zip(labels, each(guarded, range(len(models)), labels), strict=True))
    return {None: said[None]} if said.get(None) else {label: notes for label, notes in said.items() if notes}


# Lightning


class _LeftOut:
    """An object that is more than data."""


def _lightning_notes(model: Opened, is_base: bool) -> Notes:
    if model.format is not TORCH:
        return {}
    checkpoint = torch.Checkpoint(model.files[0], Spool())

    def data(entries: Notes) -> Notes:
        kept: Notes = {}
        for key, value in entries.items():
            if key in _SETTINGS and isinstance(value, dict) and entries is checkpoint.parts.rest:
                kept[key] = data(value)
            elif isinstance(key, str) and (is_base or key not in _NAMES_CODE):
                try:
                    kept[key] = checkpoint.resolved(value, key, carried=True)
                except ModelError:
                    kept[key] = _LeftOut
        return kept

    return data(checkpoint.parts.rest) if _LIGHTNING in checkpoint.parts.rest else {}


def _spelled(value: Any) -> str:
    """Equal for equal values."""
    if is_torch(value):
        return f"{value.dtype}{value.shape}{sha256(read_whole(as_tensor(value, '')).tobytes()).hexdigest()}"
    if isinstance(value, dict | Namespace):
        items = (value if isinstance(value, dict) else vars(value)).items()
        return "{" + ",".join(sorted(f"{key!r}:{_spelled(child)}" for key, child in items)) + "}"
    return "[" + ",".join(map(_spelled, value)) + "]" if isinstance(value, list | tuple) else repr(value)


def _agreed_notes(said: Sequence[Notes], nested: bool = False) -> Notes:
    """Each entry that at least half have. Lightning needs a value for it, so a tie goes to the earliest."""
    agreed, tied, left_out = {}, [], []
    for key, count in Counter(key for notes in said for key in notes).items():
        if 2 * count < len(said):
            continue
        values = [notes[key] for notes in said if key in notes]
        if key in _SETTINGS and not nested and (sections := [value for value in values if isinstance(value, dict)]):
            agreed[key] = _agreed_notes(sections, nested=True)
            continue
        votes = list(map(_spelled, values))
        [(vote, count)] = Counter(votes).most_common(1)
        if (value := values[votes.index(vote)]) is _LeftOut:
            left_out.append(key)
        else:
            agreed[key] = value
            tied += [key] if 2 * count <= len(votes) and key not in _PROGRESS else []
    if tied:
        warn(f"No majority of the checkpoints agrees on {listing(tied)}, so the output has the first usual value.")
    if left_out:
        warn(f"The output leaves out the Python objects in {listing(left_out)}; pass them to load_from_checkpoint.")
    return agreed


def _wrapped(notes: Notes, model: Model) -> Model:
    is_wrapped = isinstance(model, dict) and isinstance(model.get("state_dict"), dict)
    return _combined(notes, model if is_wrapped or not notes else {"state_dict": model})


def _combined(notes: Any, weights: Any) -> Any:
    """Such as an EMA's decay, back beside its weights."""
    if not (notes and isinstance(notes, dict) and isinstance(weights, dict)):
        return weights
    return notes | {key: _combined(notes.get(key), value) for key, value in weights.items()}


# Keras


def _members(model: Opened, is_base: bool) -> Notes:
    """With the digest of what they mean under the key None."""
    if model.format is not KERAS or keras.CONFIG not in (members := keras.members(model.files[0])):
        return {}
    architecture = json.dumps(_architecture(config := parse_json(members[keras.CONFIG], keras.CONFIG), {}))
    if not is_base and (code := _KERAS_CODE.search(json.dumps(config))):
        raise ModelError(f"its config holds code ({code[1]}); give your own .keras as the base, or write a .weights.h5")
    assets = sorted(item for item in members.items() if item[0].startswith(keras.ASSETS))
    return {None: sha256(repr((architecture, assets)).encode()).digest(), **members}


def _architecture(value: Any, names: dict[str, int], key: str = "") -> Any:
    """With numbers for the layers' names, which Keras counts up in each process: `dense`, `dense_1` and so on."""
    if isinstance(value, dict):
        if isinstance(config := value.get("config"), dict) and "DType" not in str(value.get("class_name")):
            names.setdefault(str(config.get("name")), len(names))
        return {k: _architecture(child, names, k) for k, child in value.items() if not _INCIDENTAL.fullmatch(k)}
    if isinstance(value, list):
        return [_architecture(child, names, key) for child in value]
    refers = key in ("name", "keras_history", "input_layers", "output_layers")
    return names.get(value, value) if refers and isinstance(value, str) else value


def _agreed_members(said: Mapping[str | None, Notes]) -> dict[str, bytes]:
    if not said:
        raise keras.no_architecture()
    [(digest, count)] = Counter(members[None] for members in said.values()).most_common(1)
    if 2 * count <= len(said):
        raise ModelError("no majority of the models has one architecture and vocabulary; give a .keras as the base")
    if outvoted := [label for label, members in said.items() if members[None] != digest]:
        warn(f"The architecture of {listing(outvoted)} differs from that of the majority, which the output takes.")
    chosen = next(members for members in said.values() if members[None] == digest)
    return {name: content for name, content in chosen.items() if name}
