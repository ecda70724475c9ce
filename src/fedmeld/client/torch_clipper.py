"""Clipped gradients of a torch module's rows, many at a time.

The module runs under `vmap` with one row and one view of the parameters in each lane, so that no row can reach
another's gradient, whatever the module does. Linear and convolutional layers leave `vmap` and run as one ordinary
batch; their rows' gradients come from their inputs and their outputs' gradients.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.func import vmap
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedmeld.client.clipper import TINY, Clipper
from fedmeld.client.losses import Objective
from fedmeld.client.records import Group, each_array
from fedmeld.client.torch_learner import TorchLearner
from fedmeld.errors import InvalidValueError

_VALUES_AT_ONCE = {"cpu": 1 << 22, "other": 1 << 27}


class _Outer(NamedTuple):
    """Each row's gradient as the outer product of two vectors. Its norm is the product of theirs."""

    errors: Any
    inputs: Any


class TorchClipper(Clipper):
    learner: TorchLearner

    def __init__(self, learner: TorchLearner) -> None:
        super().__init__(copy.copy(learner))
        for name, part in learner.module.named_modules():
            if isinstance(part, nn.modules.batchnorm._BatchNorm) and (part.training or part.running_mean is None):
                raise InvalidValueError(
                    f"dp_sgd cannot train the BatchNorm {name!r}, whose statistics mix the rows. "
                    "Use GroupNorm or LayerNorm, or fix its statistics by calling eval() on that layer."
                )
        loss = learner.objective.loss
        if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and loss.weight is not None:
            loss = copy.copy(loss)
            loss.reduction = "none"  # a weighted mean over one row would cancel its class's weight
        self.learner.objective = Objective(loss)
        own = dict(learner.holder.named_buffers(remove_duplicate=False))
        for path, part in learner.holder.named_modules():
            if _may_write_to_parameters(part):
                own |= {key: p for key, p in part.named_parameters(path, False, False) if type(p) is nn.Parameter}
        self.buffers = {path: buffer.detach() for path, buffer in own.items() if path not in learner.paths}
        self.constants, self.rows_at_once = learner.constants, 0

    def attempt(self, w: Any, row: Group) -> None:
        self.gradient(w, row)
        # Channels come last if the module can bear it, since pooling is then several times as quick.
        for self.memory_format in torch.channels_last, torch.contiguous_format:
            with suppress(Exception):  # vmap cannot run every module
                _, values = self._gradients(w, self._placed(row))
                self.rows_at_once = max(_VALUES_AT_ONCE.get(w.device.type, _VALUES_AT_ONCE["other"]) // values, 1)
                break

    def check(self, rows: Group) -> None:
        self.learner.objective.check(rows.targets.get("labels") if isinstance(rows.targets, Mapping) else rows.targets)

    def gradient(self, w: Any, row: Group) -> Any:
        gradient, (inputs, targets, _) = torch.zeros_like(w), self._placed(row)
        self._forget()
        self.learner.differentiate(w.clone(), inputs, targets, gradient, None)
        for index, source in self.learner.sources.items():
            if index != source:
                gradient[self.learner.packing.places[index]] = 0
        return gradient

    def add(self, w: Any, rows: Group, clip: float, seed: int, out: Any) -> None:
        size = math.ceil(rows.size / math.ceil(rows.size / (self.rows_at_once or rows.size)))
        with self.learner.seeded(seed):
            for start in range(0, rows.size, size):
                part, gradients = self._placed(rows.take(slice(start, start + size))), None
                with suppress(Exception):  # then one by one, so that a row which raises is left out alone
                    gradients = self._gradients(w, part)[0] if self.rows_at_once else None
                if gradients is None:
                    super().add(w, part, clip, seed, out)
                elif gradients:
                    self._add_clipped(gradients, clip, out)

    def finish(self, out: Any) -> None:
        super().finish(out)
        places = self.learner.packing.places
        for index, source in self.learner.sources.items():
            if index != source:  # two draws of noise for one gradient would average to less
                out[places[index]] = out[places[source]]

    def _placed(self, rows: Group) -> Group:
        return Group(self.learner.placed(rows.inputs), self.learner.placed(rows.targets), rows.size)

    def _forget(self) -> None:
        """Whatever earlier rows wrote into a buffer or a frozen parameter."""
        self.learner.constants = self.constants | {path: buffer.clone() for path, buffer in self.buffers.items()}

    def _gradients(self, w: Any, rows: Group) -> tuple[dict[int, Any], int]:
        """Those of each parameter for each row, and about how many values a row takes."""
        learner, count = self.learner, rows.size
        tensors = learner.cast(learner.packing.split(w.clone()))
        lanes = {k: tensors[k].expand(count, *tensors[k].shape).requires_grad_() for k in learner.parameters}
        layers, arrays = _Layers(lanes, self.memory_format), list[Any]()
        places = each_array(lambda array: arrays.append(array) or len(arrays) - 1, rows[:2])  # type: ignore[func-returns-value]

        def loss_of(parameters: dict[int, Any], row: list[Any]) -> Any:
            inputs, targets = each_array(lambda place: row[place][None], places)
            with layers:
                return learner.call(tensors | parameters, inputs, targets, partial(learner.objective, targets=targets))

        self._forget()
        with torch.enable_grad():
            total = vmap(loss_of, randomness="different")(lanes, arrays).sum()
            wanted = [*lanes.values(), *(use.edge for use in layers.uses)]
            found = torch.autograd.grad(total, wanted, allow_unused=True)
        terms, values = defaultdict[int, list[Any]](list), sum(array[0].numel() for array in arrays)
        for index, gradient in zip(lanes, found, strict=False):
            if gradient is not None:
                terms[index].append(gradient.to_dense().to(w.dtype))
        for use, errors in zip(layers.uses, found[len(lanes) :], strict=True):
            if errors is not None:
                values += (errors.numel() + use.inputs.numel()) // count
                for own, term in zip(use.indices, use.terms(errors.to(w.dtype), use.inputs.to(w.dtype)), strict=True):
                    if own is not None:
                        terms[own].append(term)
        gradients = {k: each[0] if len(each) == 1 else reduce(add, map(_formed, each)) for k, each in terms.items()}
        return gradients, values + sum(g[0].numel() for g in gradients.values() if not isinstance(g, _Outer))

    def _add_clipped(self, gradients: Mapping[int, Any], clip: float, out: Any) -> None:
        def squares(rows: Any) -> Any:
            norms = self.learner.fetch(torch.linalg.vector_norm(_as_stored(rows)[0], dim=1))
            return np.square(norms, dtype=np.float64) + TINY

        total = sum(math.prod(map(squares, g)) if isinstance(g, _Outer) else squares(g) for g in gradients.values())
        factors, views = out.new_tensor(self.factors(np.asarray(total), clip)), self.learner.packing.split(out)
        if not factors.all():  # zero times NaN is not zero
            gradients, factors = each_array(lambda rows: rows[factors > 0], gradients), factors[factors > 0]
        for index, gradient in gradients.items():
            if isinstance(gradient, _Outer):
                views[index].addmm_((gradient.errors * factors[:, None]).T, gradient.inputs)
            else:
                rows, axes = _as_stored(gradient)
                view = views[index].permute(axes)
                view += (factors @ rows).view(view.shape)


def _may_write_to_parameters(layer: Any) -> bool:
    """Of torch's own, only an embedding with `max_norm` does. The rest hold most frozen weights, so are not copied."""
    return not type(layer).__module__.startswith("torch.nn.") or getattr(layer, "max_norm", None) is not None


def _as_stored(rows: Any) -> tuple[Any, list[int]]:
    """Each row flat, with its axes in the order that they have in memory, which spares a copy; and that order."""
    axes = sorted(range(rows.ndim - 1), key=lambda axis: -rows.stride(axis + 1))
    return rows.permute(0, *(axis + 1 for axis in axes)).reshape(len(rows), math.prod(rows.shape[1:])), axes


def _formed(term: Any) -> Any:
    return term.errors[:, :, None] * term.inputs[:, None] if isinstance(term, _Outer) else term


class _Use(NamedTuple):
    """One call of a layer."""

    indices: tuple[int | None, ...]
    """Those of its weight and bias, where they are trained."""
    inputs: Any
    edge: Any
    """Where its outputs' gradient arrives, even if they are later changed in place."""
    terms: Callable[[Any, Any], tuple[Any, Any]]
    """The rows' gradients of weight and bias, from the outputs' gradient and the inputs."""


class _Layers(TorchFunctionMode):  # type: ignore[misc]
    """Takes over the calls of linear and convolutional layers on trained weights, and notes them."""

    def __init__(self, lanes: Mapping[int, Any], memory_format: Any) -> None:
        super().__init__()
        self.memory_format = memory_format
        self.indices = {id(lane): index for index, lane in lanes.items()}
        self.uses: list[_Use] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        usual = (function, len(args)) in ((functional.linear, 3), (functional.conv2d, 7)) and not kwargs
        if usual and torch.is_grad_enabled():
            return _OutOfVmap.apply(partial(self._run, function, args[3:]), *args[:3])
        return function(*args, **kwargs or {})

    def _run(self, function: Any, settings: Any, axes: Any, inputs: Any, weight: Any, bias: Any) -> Any:
        indices = self.indices.get(id(weight)), self.indices.get(id(bias))
        plain = indices[0] is not None and axes[0] is not None and (indices[1] is not None or axes[2] is None)
        if function is functional.linear:
            plain, row_axes = plain and weight.ndim == 3, 1
        else:
            plain, row_axes = plain and settings[3] == 1 and not isinstance(settings[1], str), 3
        if not plain:
            return vmap(lambda *tensors: function(*tensors, *settings), axes)(inputs, weight, bias)
        inputs = inputs.movedim(axes[0], 0)
        batch, count = inputs.reshape(-1, *inputs.shape[-row_axes:]), len(inputs)
        # The weight asks for a gradient only so that the outputs get one.
        weight, bias = weight[0].detach().requires_grad_(), bias if indices[1] is None else bias[0].detach()
        if settings:
            batch = batch.to(memory_format=self.memory_format)
        outputs = function(batch, weight, bias, *settings)
        terms = partial(_conv_terms, count, weight.shape, *settings[:3]) if settings else partial(_linear_terms, count)
        self.uses.append(_Use(indices, batch.detach(), get_gradient_edge(outputs), terms))
        return outputs.view(*inputs.shape[:-row_axes], *outputs.shape[1:])


class _OutOfVmap(torch.autograd.Function):  # type: ignore[misc]
    """Calls a function on the tensors as they are outside `vmap`, with their axis of rows."""

    @staticmethod
    def setup_context(*_: Any) -> None: ...

    @staticmethod
    def vmap(_: Any, axes: tuple[int | None, ...], function: Any, *tensors: Any) -> tuple[Any, int]:
        return function(axes[1:], *tensors), 0


def _linear_terms(count: int, errors: Any, inputs: Any) -> tuple[Any, Any]:
    if len(inputs) == count:
        return _Outer(errors, inputs), errors
    errors, inputs = errors.unflatten(0, (count, -1)), inputs.unflatten(0, (count, -1))
    return errors.mT @ inputs, errors.sum(1)


def _conv_terms(count: int, shape: Any, stride: Any, padding: Any, dilation: Any, errors: Any, inputs: Any) -> Any:
    stride, (top, left), dilation = (np.broadcast_to(pair, 2).tolist() for pair in (stride, padding, dilation))
    patches = functional.pad(inputs, (left, left, top, top)) if top or left else inputs
    for axis, size, step, gap in zip((2, 3), shape[2:], stride, dilation, strict=True):
        patches = patches.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
    patches = patches.permute(0, 2, 3, 4, 5, 1).reshape(count, -1, math.prod(shape[1:]))
    errors = errors.permute(0, 2, 3, 1).reshape(count, -1, shape[0])
    return (errors.mT @ patches).view(count, shape[0], *shape[2:], shape[1]).movedim(-1, 2), errors.sum(1)
