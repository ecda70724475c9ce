"""Finding a model's last layers and its normalisation layers, which clients may keep to themselves."""

import re

from fedmeld.models.containers import Flat
from fedmeld.models.naming import layers_of
from fedmeld.models.statistics import unnamed_batch_norms

_NORM_TENSOR = re.compile(r"[./](weight|scale|gamma|running_mean|moving_mean|mean)(:0)?$")


def last_layers(model: Flat, count: int) -> frozenset[str]:
    return frozenset(model.names[index] for layer in list(layers_of(model.names).values())[-count:] for index in layer)


def norm_layers(model: Flat) -> frozenset[str]:
    """The tensors of layers that hold only vectors, and in an unnamed list those of BatchNorm."""
    names, shapes, found = model.names, [tensor.shape for tensor in model.tensors], set[int]()
    for layer in layers_of(names).values():
        if all(len(shapes[k]) <= 1 for k in layer) and any(_NORM_TENSOR.search(names[k]) for k in layer):
            found.update(layer)
    for *scale_and_shift, mean, variance, counter in unnamed_batch_norms(names, model.tensors):
        found.update((mean, variance, counter))
        if [shapes[index] for index in scale_and_shift] == [shapes[mean]] * 2:
            found.update(scale_and_shift)
    return frozenset(names[index] for index in found)
