"""What a framework's own objects say of their tensors: torch modules, Keras models and Flax NNX's variables."""

import re
import sys
from collections import defaultdict
from typing import Any, NamedTuple

from fedmeld.models.containers import Flat, is_keras, leaves_of
from fedmeld.models.naming import renamed
from fedmeld.models.tensors import is_torch

_NONE = frozenset[str]()
_KERAS_WEIGHT = re.compile(r"kernel|bias|embeddings|gamma|beta|alpha|scale")


class Kinds(NamedTuple):
    """By name. Plain arrays are of no known kind."""

    learned: frozenset[str] = _NONE
    fixed: frozenset[str] = _NONE
    """Parameters without a gradient."""
    buffers: frozenset[str] = _NONE


def kinds_of(model: Flat) -> Kinds:
    if is_keras(model.module):
        variables = _keras_variables(model)
        learned = frozenset(name for name, variable in variables.items() if variable.trainable)
        weights = frozenset(name for name, variable in variables.items() if _KERAS_WEIGHT.search(variable.name))
        kinds = Kinds(learned, weights - learned, frozenset(model.names) - weights - learned if variables else _NONE)
    elif model.module is not None:
        parameters = dict(model.module.named_parameters(remove_duplicate=False))
        learned = frozenset(name for name, parameter in parameters.items() if parameter.requires_grad)
        buffers = frozenset(name for name, _ in model.module.named_buffers(remove_duplicate=False))
        kinds = Kinds(learned, frozenset(parameters) - learned, buffers)
    elif (nnx := sys.modules.get("flax.nnx")) and isinstance(model.container, nnx.State):
        leaves = dict(leaves_of(model.container))
        learned = frozenset(name for name, leaf in leaves.items() if isinstance(leaf, nnx.Param))
        kinds = Kinds(learned, _NONE, frozenset(n for n, v in leaves.items() if isinstance(v, nnx.Variable)) - learned)
    else:
        return Kinds()
    # A module in which nothing trains is only being used to evaluate, and says nothing of its clients'.
    kinds = kinds if kinds.learned else Kinds(kinds.fixed, _NONE, kinds.buffers)
    return Kinds(*(frozenset(renamed(names, model.names).values()) for names in kinds))


def keras_paths(model: Flat) -> dict[str, str]:
    """What Keras calls each tensor, in the order of its layers. Empty for any other model."""
    return {name: variable.path for name, variable in _keras_variables(model).items()} if is_keras(model.module) else {}


def _keras_variables(model: Flat) -> dict[str, Any]:
    variables = model.module.weights
    if not is_torch(model.module, "Module"):
        return dict(zip(model.names, variables, strict=True)) if len(variables) == len(model.names) else {}
    names = defaultdict[int, list[str]](list)
    for name, parameter in model.module.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    known = set(model.names)
    return {name: variable for variable in variables for name in names[id(variable.value)] if name in known}
