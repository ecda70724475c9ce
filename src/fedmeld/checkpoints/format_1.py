"""Opening a checkpoint in format 1, which did not list every role. The steps' state fits only the roles of its day."""

import re
from collections.abc import Iterator
from typing import Any

from fedmeld.models.containers import Flat
from fedmeld.models.roles import Roles
from fedmeld.models.tensors import is_floating
from fedmeld.steps.personal import Personal
from fedmeld.strategy import Strategy

_NORM_TENSOR = re.compile(r"[./](weight|scale|gamma|running_mean|moving_mean|mean)(:0)?$")
_POSITION = re.compile(r"(?:arr_|layer_)?(\d+)")


def roles(metadata: dict[str, Any], strategy: Strategy, model: Flat) -> Roles:
    local = (
        _personal(step, model) if isinstance(step, Personal) else step.local_tensors(model)
        for step in strategy.algorithms
    )
    return Roles(statistics=frozenset(metadata["buffers"]), local=frozenset[str]().union(*local))


def _personal(step: Personal, model: Flat) -> frozenset[str]:
    names, shapes, layers = model.names, [tensor.shape for tensor in model.tensors], _layers(model.names)
    if isinstance(step.layers, int):
        return frozenset(names[index] for layer in layers[-step.layers :] for index in layer)
    if step.layers != "norm":
        return step.local_tensors(model)
    found = [
        own
        for own in layers
        if all(len(shapes[k]) <= 1 for k in own) and any(_NORM_TENSOR.search(names[k]) for k in own)
    ]
    for *before, mean, variance, counter in unnamed_batch_norms(model):
        found.append([mean, variance, counter, *(before if [shapes[k] for k in before] == [shapes[mean]] * 2 else ())])
    return frozenset(names[index] for layer in found for index in layer)


def _layers(names: tuple[str, ...]) -> list[list[int]]:
    layers: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        layers.setdefault(name[: max(name.rfind("."), name.rfind("/")) + 1] or name, []).append(index)
    return list(layers.values())


def unnamed_batch_norms(model: Flat) -> Iterator[list[int]]:
    """Each run of two vectors and a counter, after up to two tensors that come before it."""
    numbers, tensors = [int(match[1]) for match in map(_POSITION.fullmatch, model.names) if match], model.tensors
    order = sorted(range(len(tensors)), key=numbers.__getitem__) if len(numbers) == len(tensors) else []
    for place in range(2, len(order)):
        mean, variance, counter = (tensors[index] for index in order[place - 2 : place + 1])
        vectors = len(mean.shape) == 1 and mean.shape == variance.shape and not counter.shape
        if vectors and is_floating(mean.dtype) and is_floating(variance.dtype) and not is_floating(counter.dtype):
            yield order[max(place - 4, 0) : place + 1]
