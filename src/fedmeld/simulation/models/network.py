"""The built-in linear model and multilayer perceptron, in NumPy."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from fedmeld.client.clipper import TINY, Clipper
from fedmeld.client.learner import Batch
from fedmeld.client.records import Group
from fedmeld.models.tensors import Array
from fedmeld.simulation.federation import Federation
from fedmeld.simulation.models import dense
from fedmeld.simulation.models.base import LayoutOf, SimulatedModel

_BLOCK_VALUES = 5 << 18


class Network(SimulatedModel):
    """Linear layers with ReLU between, named and initialised as in `torch.nn.Sequential`."""

    threaded = True

    def __init__(self, hidden: Sequence[int], data: Federation, layout_of: LayoutOf, seed: int) -> None:
        features = data.features.reshape(len(data.features), -1).astype(np.float32, order="C", copy=False)
        rng, initial = np.random.default_rng([seed, 1]), {}
        for layer, (inputs, outputs) in enumerate(pairwise([features.shape[1], *hidden, len(data.classes) or 1])):
            for name, shape in (("weight", (outputs, inputs)), ("bias", (outputs,))):
                initial[f"{2 * layer}.{name}"] = rng.uniform(-(inputs**-0.5), inputs**-0.5, shape).astype(np.float32)
        super().__init__(initial, layout_of, features)
        self.classifies, self.block_size = bool(data.classes), max(_BLOCK_VALUES // self.packing.size, 1)

    def descend(self, w: Array, direction: Array, rate: float) -> None:
        dense.descend(w, direction, rate)

    def outputs(self, w: Array, inputs: Array) -> Array:
        return _forward(self.packing.split(w), inputs)[-1]

    def step(self, w: Array, batch: Batch, rate: float) -> Array:
        return self.gradient(w, batch, w, rate)

    def gradient(self, w: Array, batch: Batch, out: Array, rate: float | None = None) -> Array:
        """With a rate, `out` is `w`, and takes the step."""
        tensors = self.packing.split(w)
        targets = self.packing.split(out) if rate is None else tensors
        *activations, error = _forward(tensors, batch.inputs)
        counts = batch.counts[:, None]
        shares = ((np.arange(error.shape[1]) < counts) / counts).astype(np.float32)
        losses = _into_errors(error, batch.targets, self.classifies)
        error *= shares[..., None]
        ones = np.ones((*shares.shape, 1), np.float32)
        for layer in reversed(range(len(activations))):
            own = error
            if layer:  # before a step changes the weights
                error = dense.backward(own, tensors[2 * layer])
                error *= activations[layer] > 0
            dense.weight_gradient(own, activations[layer], targets[2 * layer], rate)
            dense.weight_gradient(ones, own, targets[2 * layer + 1][:, None], rate)
        means: Array = np.vecdot(losses.reshape(shares.shape), shares)
        return means

    def clipper(self) -> Clipper:
        return _NetworkClipper(self)


class _NetworkClipper(Clipper):
    """A row's gradient of a layer is the outer product of its error and its input, so it need not be formed."""

    learner: Network

    def attempt(self, w: Array, row: Group) -> None: ...

    def add(self, w: Array, rows: Group, clip: float, seed: int, out: Array) -> None:
        tensors, sums = map(self.learner.packing.split, (w, out))
        *inputs, error = _forward(tensors, rows.inputs)
        _into_errors(error, rows.targets, self.learner.classifies)
        errors = [error]
        for layer in range(len(inputs) - 1, 0, -1):
            errors.insert(0, errors[0] @ tensors[2 * layer])
            errors[0] *= inputs[layer] > 0
        pairs = list(zip(errors, inputs, strict=True))
        squares = sum((np.vecdot(e, e).astype(np.float64) + TINY) * (np.vecdot(x, x) + 1) for e, x in pairs)  # 1: bias
        factors = self.factors(np.asarray(squares), clip).astype(np.float32)
        kept = slice(None) if factors.all() else factors > 0  # zero times NaN is not zero
        for layer, (error, below) in enumerate(pairs):
            scaled = error[kept] * factors[kept, None]
            sums[2 * layer] += scaled.T @ below[kept]
            sums[2 * layer + 1] += scaled.sum(axis=0)


def _into_errors(outputs: Array, targets: Array, classifies: bool) -> Array:
    """Turn each row's outputs into the gradient of its loss, in place, and give the losses."""
    if not classifies:
        outputs -= targets[..., None]
        squares: Array = np.square(outputs)
        outputs *= 2
        return squares
    outputs -= outputs.max(axis=-1, keepdims=True)
    truth = np.arange(targets.size) * outputs.shape[-1] + targets.ravel()
    logits = outputs.ravel()[truth]
    totals = np.exp(outputs, out=outputs).sum(axis=-1, keepdims=True)
    outputs /= totals
    outputs.ravel()[truth] -= 1
    losses: Array = np.log(totals).ravel() - logits
    return losses


def _forward(tensors: Mapping[int, Array], inputs: Array) -> list[Array]:
    """Each layer's input, and then the last one's output."""
    activations = [inputs]
    for index in range(0, len(tensors), 2):
        if len(activations) > 1:
            np.maximum(activations[-1], 0, out=activations[-1])
        activations.append(dense.forward(activations[-1], tensors[index]))
        activations[-1] += tensors[index + 1][..., None, :]
    return activations
