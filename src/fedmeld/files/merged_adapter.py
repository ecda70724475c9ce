"""PEFT folders of different ranks and targets as models of one layout, and the folder that their merge becomes."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from statistics import median_low
from typing import Any

import numpy as np

from fedmeld.errors import MismatchError, ModelError, each
from fedmeld.files import folders
from fedmeld.files.adapters import scalings
from fedmeld.files.configs import majority
from fedmeld.files.formats.safetensors import Spec, put_whole
from fedmeld.files.inputs import Inputs
from fedmeld.models.adapters import (
    PLAIN_STARTS,
    PREFIX,
    SCALING,
    VARIANT,
    Padded,
    described,
    factor_pairs,
    layer_of,
    scaling_text,
    scalings_of,
)
from fedmeld.models.containers import Flat
from fedmeld.models.tensors import Tensor, is_floating

MOST_RANK = 4096

_NEEDED_TO_LOAD = (
    "modules_to_save",
    "bias",
    "lora_bias",
    "fan_in_fan_out",
    "trainable_token_indices",
    "layer_replication",
)
_INHERITED = (
    "base_model_name_or_path",
    "revision",
    "task_type",
    "peft_version",
    "lora_dropout",
    "use_rslora",
    "ensure_weight_tying",
)
_TARGETS = "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"
_SCALINGS = "r", "lora_alpha", "rank_pattern", "alpha_pattern"

type Config = Mapping[str, Any]


class MergedAdapter(dict[str, Any]):
    """A merged adapter's tensors, under the names that PEFT saves them by."""

    config: dict[str, Any]
    """The content of its adapter_config.json."""
    error: float
    """The Frobenius norm of what was cut to reach `rank`, relative to that of the exact products."""


class AdapterFolders:
    """The inputs of a merge, and then its base if it has one."""

    def __init__(self, inputs: Inputs) -> None:
        if inputs.destination and not inputs.destination.is_folder:
            raise ModelError(
                f"Output {str(inputs.destination.path)!r}: a merged adapter needs its config, so name a folder."
            )
        self.inputs, flats = inputs, [model.flat for model in inputs.opened if model]
        configs = each(
            lambda folder: folders.read_json(folder, folders.ADAPTER_CONFIG),
            filter(None, inputs.folders),
            inputs.labels,
        )
        tensors = each(lambda given: _checked(*given), zip(configs, flats, strict=True), inputs.labels)
        self.shapes: dict[tuple[str, str], tuple[tuple[int, ...], tuple[int, ...]]] = {}
        """Those of each B and A, at the highest rank that any adapter gives them."""
        each(self._widen, tensors, inputs.labels)
        self.models = [self._padded(own, flat) for own, flat in zip(tensors, flats, strict=True)]
        voters = slice(inputs.count, None) if len(flats) > inputs.count else slice(None)
        self.configs, self.targeted = configs[voters], [_ranks(own).keys() for own in tensors[voters]]
        self.scalings = _usual_scalings(flats[voters], self.targeted)
        self.scalings = _usual_scalings(flats, [_ranks(own).keys() for own in tensors]) | self.scalings
        self.facts = {SCALING: scaling_text(self.scalings or {"": 1.0})}

    def _widen(self, tensors: Mapping[str, Tensor]) -> None:
        for names in factor_pairs(tuple(tensors)):
            b, a = (tensors[name].shape for name in names)
            most_b, most_a = self.shapes.setdefault(names, (b, a))
            if (given := (b[0], *a[1:])) != (usual := (most_b[0], *most_a[1:])):
                raise MismatchError(f"the product of {layer_of(names[0])!r} has shape {given}, not {usual}")
            self.shapes[names] = max((b, a), (most_b, most_a))

    def _padded(self, own: Mapping[str, Tensor], flat: Flat) -> Flat:
        """A layer that an adapter does not target has factors of rank zero."""
        tensors, dtype = dict(own), own[factor_pairs(tuple(own))[0][0]].dtype
        for (b, a), (b_shape, a_shape) in self.shapes.items():
            for name, shape, empty in ((b, b_shape, (b_shape[0], 0, *b_shape[2:])), (a, a_shape, (0, *a_shape[1:]))):
                tensor = own[name] if name in own else np.empty(empty, dtype)
                tensors[name] = tensor if tensor.shape == shape else Padded(tensor, shape)
        tensors = dict(sorted(tensors.items()))
        return Flat(tuple(tensors), list(tensors.values()), tensors, about=flat.about)

    def merged(self, tensors: Mapping[str, Tensor], error: float) -> MergedAdapter:
        ranks = {layer: rank for layer, rank in _ranks(tensors).items() if rank}
        dropped = {name for pair in self.shapes for name in pair if layer_of(pair[0]) not in ranks}
        adapter = MergedAdapter((_wrapped(name, ranks), t) for name, t in tensors.items() if name not in dropped)
        adapter.config, adapter.error = self._config(ranks), error
        return adapter

    def write(self, adapter: MergedAdapter, strategy: str) -> None:
        assert self.inputs.destination is not None
        files = self.inputs.agreed_files()
        files.pop(folders.CONFIG, None)  # loaders would take the folder for a whole model
        files[folders.ADAPTER_CONFIG] = json.dumps(adapter.config, indent=2).encode() + b"\n"
        specs = {name: Spec(tensor.shape, tensor.dtype) for name, tensor in adapter.items()}
        notes = {"strategy": strategy, "error": adapter.error}
        with self.inputs.destination.folder(folders.ADAPTER_WEIGHTS, specs, files, notes, shard=False) as put:
            put_whole(put, adapter)
            self.inputs.check_unchanged()

    def _config(self, ranks: Mapping[str, int]) -> dict[str, Any]:
        """The clients' own settings wherever they still hold, and else ones that keep each layer's scaling."""
        config: dict[str, Any] = {"peft_type": "LORA", "inference_mode": True}
        for key in _NEEDED_TO_LOAD:
            if (agreed := _agreed(self.configs, [key])) is None:
                raise ModelError(f"No majority of the adapters agrees on {key}.")
            config |= agreed
        for key in _INHERITED:
            config |= _agreed(self.configs, [key]) or {}
        # Spellings of the base model may differ, and the round has found that they mean the same.
        if names := Counter(str(name) for own in self.configs if (name := own.get(_INHERITED[0]))):
            config[_INHERITED[0]] = names.most_common(1)[0][0]
        alike = [own if layers == ranks.keys() else {} for own, layers in zip(self.configs, self.targeted, strict=True)]
        config |= _agreed(alike, _TARGETS) or {"target_modules": _targets(self.configs, ranks)}
        wanted = dict(zip(ranks, scalings_of(self.facts, list(ranks)), strict=True))
        with suppress(ModelError):
            if (own := _agreed(self.configs, _SCALINGS)) and scalings(config | own, ranks) == wanted:
                return config | own
        alphas = {k: _tidy(wanted[k] * rank ** (0.5 if config.get("use_rslora") else 1)) for k, rank in ranks.items()}
        return config | _patterned("r", "rank_pattern", ranks) | _patterned("lora_alpha", "alpha_pattern", alphas)


def _checked(config: Config, flat: Flat) -> dict[str, Tensor]:
    """The tensors, named as if no layer were wrapped, since clients may wrap different ones."""
    if config.get("peft_type") != "LORA":
        raise ModelError(f"it is a {config.get('peft_type')!r:.40} adapter, and only LORA adapters merge as products")
    if config.get("init_lora_weights", True) not in PLAIN_STARTS:
        raise ModelError(
            f"its init_lora_weights={config['init_lora_weights']!r:.40} changes the frozen weights too; "
            "save it with path_initial_model_for_weight_conversion"
        )
    if variant := dict(flat.about).get(VARIANT):
        raise ModelError(f"its setting {variant!r:.60} makes it other than a sum of products B·A")
    names = tuple(
        (PREFIX + name.removeprefix(PREFIX) if ".lora_" in name else name).replace(".base_layer.", ".")
        for name in flat.names
    )
    tensors, pairs = dict(zip(names, flat.tensors, strict=True)), factor_pairs(names)
    if not pairs:
        raise ModelError("it holds no LoRA factors")
    for pair in described(pairs, {name: k for k, name in enumerate(names)}, [t.shape for t in flat.tensors]):
        if pair.a_shape[0] > MOST_RANK:
            raise ModelError(f"{pair.layer!r:.100} has rank {pair.a_shape[0]:,}, and the limit is {MOST_RANK:,}")
        if pair.transposed or not all(is_floating(flat.tensors[k].dtype) for k in (pair.b, pair.a)):
            raise ModelError(f"the factors of {pair.layer!r:.100} are not floating-point matrices as PEFT saves them")
    known = {name for b, a in pairs for name in (b, a, b.removesuffix("weight") + "bias")}
    if odd := next((name for name in names if ".lora_" in name and name not in known), None):
        raise ModelError(f"tensor {odd!r:.120} is not one of a plain pair of LoRA factors")
    return tensors


def _ranks(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return {layer_of(b): tensors[a].shape[0] for b, a in factor_pairs(tuple(tensors))}


def _usual_scalings(models: Sequence[Flat], targeted: Sequence[Iterable[str]]) -> dict[str, float]:
    """Each layer's median, which no one client can dictate."""
    stated: dict[str, list[float]] = {}
    for model, layers in zip(models, map(list, targeted), strict=True):
        for layer, scaling in zip(layers, scalings_of(dict(model.about), layers), strict=True):
            if 0 < abs(scaling) < math.inf:
                stated.setdefault(layer, []).append(scaling)
    return {layer: median_low(values) for layer, values in stated.items()}


def _wrapped(name: str, layers: Mapping[str, int]) -> str:
    """PEFT's name for a tensor, in an adapter that targets these layers."""
    owner, _, leaf = name.rpartition(".")
    return f"{owner}.base_layer.{leaf}" if owner.removeprefix(PREFIX) in layers and "lora_" not in leaf else name


def _agreed(configs: Sequence[Config], keys: Sequence[str]) -> dict[str, Any] | None:
    """Those of these settings that are on, if most configs agree on them all."""

    def vote(config: Config) -> str:
        on = {
            key: config[key]
            for key in keys
            if config.get(key) not in (None, "none", [], {}) and config[key] is not False
        }
        # PEFT saves sets in any order, and lists the task's head again each time that an adapter is loaded and saved.
        return json.dumps(
            {k: sorted(set(map(str, v))) if "modules" in k and isinstance(v, list) else v for k, v in on.items()}
        )

    winner = majority(list(map(vote, configs)))
    return None if winner is None else dict(json.loads(winner))


def _targets(configs: Sequence[Config], layers: Iterable[str]) -> str | list[str]:
    """A listed name also matches longer ones that end in it, which clients may have taken care to leave out."""
    exact = any(isinstance(config.get("target_modules"), str) or config.get("exclude_modules") for config in configs)
    return "|".join(map(re.escape, layers)) if exact else list(layers)


def _tidy(number: float) -> float:
    return round(number) if abs(number) < 2**53 and math.isclose(number, round(number), rel_tol=1e-14) else number


def _patterned(key: str, pattern_key: str, values: Mapping[str, float]) -> dict[str, Any]:
    [(usual, _)] = Counter(values.values()).most_common(1)
    return {key: usual, pattern_key: {f"^{re.escape(k)}": value for k, value in values.items() if value != usual}}
