"""Opening a checkpoint in format 1, which did not list every role. The steps' state fits only the roles of its day."""

import re
from typing import Any

from fedmeld.models.containers import Flat
from fedmeld.models.naming import layers_of
from fedmeld.models.roles import Roles
from fedmeld.models.statistics import unnamed_batch_norms
from fedmeld.steps.personal import Personal
from fedmeld.strategy import Strategy

_NORM_TENSOR = re.compile(r"[./](weight|scale|gamma|running_mean|moving_mean|mean)(:0)?$")


def roles(metadata: dict[str, Any], strategy: Strategy, model: Flat) -> Roles:
    local = (
        _personal(step, model) if isinstance(step, Personal) else step.local_tensors(model)
        for step in strategy.algorithms
    )
    return Roles(statistics=frozenset(metadata["buffers"]), local=frozenset[str]().union(*local))


def _personal(step: Personal, model: Flat) -> frozenset[str]:
    names, shapes, layers = (
        model.names,
        [tensor.shape for tensor in model.tensors],
        list(layers_of(model.names).values()),
    )
    if isinstance(step.layers, int):
        return frozenset(names[index] for layer in layers[-step.layers :] for index in layer)
    if step.layers != "norm":
        return step.local_tensors(model)
    found = [
        own
        for own in layers
        if all(len(shapes[k]) <= 1 for k in own) and any(_NORM_TENSOR.search(names[k]) for k in own)
    ]
    for *before, mean, variance, counter in unnamed_batch_norms(names, model.tensors):
        found.append([mean, variance, counter, *(before if [shapes[k] for k in before] == [shapes[mean]] * 2 else ())])
    return frozenset(names[index] for layer in found for index in layer)
