"""Telling the model in a training checkpoint from the optimiser, the epoch and the like."""

import re
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, NamedTuple

from fedmeld.errors import ModelError
from fedmeld.files.formats.pickles import Record
from fedmeld.files.formats.torch_objects import Saved
from fedmeld.models.containers import EXTRA_STATE
from fedmeld.models.tensors import is_floating

_MODEL_KEYS = frozenset({"state_dict", "model_state_dict", "model_state", "model", "net"})
_OPTIMISER = re.compile(r"optimi[sz]er|(^|_)optim($|_)|^(loops|callbacks|lr_schedulers)$", re.IGNORECASE)
_OPTIMISER_KEYS = "param_groups", "exp_avg", "momentum_buffer"
_BOOKKEEPING = re.compile(
    r"(^|_)(epochs?|steps?|iters?|iterations?|round|loss(es)?|accs?|accuracy|accuracies|scores?|metrics?|history"
    r"|args|opts?|config|cfg|lr|scheduler|rng|seed|version)($|_)",
    re.IGNORECASE,
)
_MOST_LEVELS = 3


class Parts(NamedTuple):
    model: Any
    rest: dict[Any, Any]
    """What lay beside it, in the checkpoint's own nesting."""


def _tensors(value: Any) -> Iterator[Saved]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), Saved):
            yield value
        elif isinstance(value, dict | list | tuple):
            waiting += value.values() if isinstance(value, dict) else value


def _has_weights(value: Any) -> bool:
    """Scalars alone are metrics, and integers alone the states of random generators."""
    return any(tensor.shape and is_floating(tensor.dtype) for tensor in _tensors(value))


def _is_optimiser(key: Any, value: Any) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    states = [value] if isinstance(value, dict) else [item for item in value if isinstance(item, dict)]
    return bool(_OPTIMISER.search(str(key))) or any(name in state for state in states for name in _OPTIMISER_KEYS)


def _is_module(value: Any) -> bool:
    """Whether it is a whole torch module that may have weights."""
    state = value.state if isinstance(value, Record) and type(value.state) is dict else {}
    return any(getattr(part, "entries", part) for part in map(state.get, ("_parameters", "_modules")))


def _is_note(key: Any, value: Any) -> bool:
    """Whether it is something that a training script would save, and a model would not hold."""
    if isinstance(value, Namespace) or str(key).endswith("hyper_parameters"):
        return True
    return bool(_BOOKKEEPING.search(str(key))) and not any(_tensors(value))


def _is_checkpoint(content: Any, levels: int) -> bool:
    return bool(levels and isinstance(content, dict)) and any(
        (key in _MODEL_KEYS and isinstance(value, dict))
        or _is_optimiser(key, value)
        or _is_note(key, value)
        or _is_checkpoint(value, levels - 1)
        for key, value in content.items()
        if not str(key).endswith(EXTRA_STATE)
    )


def _model_keys(entries: dict[Any, Any]) -> list[Any]:
    named = {key for key in _MODEL_KEYS if isinstance(entries.get(key), dict) and any(_tensors(entries[key]))}
    nested = named or any(not isinstance(value, Saved) and _has_weights(value) for value in entries.values())

    def belongs(key: Any, value: Any) -> bool:
        if key in named or str(key).endswith(EXTRA_STATE):
            return True
        if _is_module(value):
            raise ModelError(f"{key!r:.80} is a whole module, which is unsafe to load; save its `state_dict()`")
        if _is_note(key, value):
            return False
        if not nested:  # the entries are themselves a state dict
            return isinstance(value, Record) or any(_tensors(value))
        if isinstance(value, Saved) and value.is_parameter:
            return True
        if not isinstance(value, dict) and _BOOKKEEPING.search(str(key)):
            return any(len(tensor.shape) > 1 and is_floating(tensor.dtype) for tensor in _tensors(value))
        return _has_weights(value) or (isinstance(value, Saved) and is_floating(value.dtype) and not named)

    return [key for key, value in entries.items() if belongs(key, value)]


def split(content: Any, unwrap: bool = True, levels: int = _MOST_LEVELS) -> Parts:
    """All weights are part of the model. One state dict alone is the model itself, and several keep their keys."""
    if not _is_checkpoint(content, levels) or not any(_tensors(content)):
        return Parts(content, {})
    rest = {key: value for key, value in content.items() if not _is_optimiser(key, value)}
    keys, model = _model_keys(rest), type(content)()
    alone = unwrap and len(keys) == 1 and isinstance(rest[keys[0]], dict | list)
    for key in keys:
        model[key], beside = split(rest.pop(key), alone, 0 if str(key).endswith(EXTRA_STATE) else levels - 1)
        if beside:
            rest[key] = beside
    return Parts(model[keys[0]] if alone else model, rest)
