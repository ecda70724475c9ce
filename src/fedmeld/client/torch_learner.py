"""Gradients of any torch module, for a block of clients at once where `torch.func.vmap` can run it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch.func import functional_call, vmap

from fedmeld.client.learner import Batch, Learner
from fedmeld.client.losses import Loss, are_probabilities, loss_of, main_output
from fedmeld.client.optimizers import LocalOptimizer, Pace
from fedmeld.client.packing import Packing
from fedmeld.client.plan import Plan
from fedmeld.errors import InvalidValueError
from fedmeld.models.tensors import Array
from fedmeld.steps.clients import Vectors


class _Holder(torch.nn.Module):  # type: ignore[misc]
    """Lets `functional_call` cover the backward pass too, where activation checkpointing runs layers again."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.held = module

    def forward(self, inputs: Any, then: Callable[[Any], Any]) -> Any:
        return then(self.held(*inputs) if isinstance(inputs, tuple) else self.held(inputs))


class TorchLearner(Learner):
    """Runs the module with the block's tensors in place of its own, which it leaves as they are."""

    def __init__(self, module: Any, packing: Packing, loss: Loss | None = None) -> None:
        self.module, self.packing, self.loss = module, packing, loss
        self.holder, self.batched, self.draws = _Holder(module), False, True
        self.probabilities: bool | None = None
        """Whether the outputs are, once that is known."""
        own = module.state_dict(keep_vars=True)
        self.tensors = [own[name] for name in packing.names]
        self.device = self.tensors[0].device
        # Tied weights are one tensor under several names. The first stands for all.
        first: dict[int, int] = {}
        self.sources = [first.setdefault(id(tensor), index) for index, tensor in enumerate(self.tensors)]
        self.parameters = [index for index in first.values() if self.tensors[index].requires_grad]
        self.statistics = [index for index in first.values() if not isinstance(self.tensors[index], torch.nn.Parameter)]
        self.distinct = list(first.values())
        if not self.parameters:
            raise InvalidValueError("The module has no parameter that requires a gradient.")
        if not all(tensor.requires_grad for tensor in self.tensors):
            flags = [np.full(tensor.shape, tensor.requires_grad) for tensor in self.tensors]
            self.trainable = self.place(packing.pack(flags))

    def place(self, array: Array) -> Any:
        return torch.from_numpy(array).to(self.device)

    def fetch(self, vectors: Any) -> Array:
        array: Array = vectors.cpu().numpy()
        return array

    def zeros_like(self, vectors: Any) -> Any:
        return torch.zeros_like(vectors)

    def step(self, w: Any, batch: Batch, rate: float) -> Array:
        return self.gradient(w, batch, w, rate)

    def gradient(self, w: Any, batch: Batch, out: Any, rate: float | None = None) -> Array:
        """With a rate, `out` is `w`, and takes the step."""
        losses, first = [], 0
        with self.seeded(batch.seed):
            # A loss or a BatchNorm may look across a batch, so padding must not reach it.
            for rows, run in groupby(batch.counts.tolist()):
                last = first + len(list(run))
                for at in [slice(first, last)] if self.batched and last - first > 1 else range(first, last):
                    inputs, targets = (self._rows(data, at, rows) for data in (batch.inputs, batch.targets))
                    with _lone_rows_pass(self.module if rows == 1 else None):
                        losses.append(self.differentiate(w[at], inputs, targets, out[at], rate).reshape(-1))
                first = last
        return self.fetch(torch.cat(losses).float())

    def outputs(self, w: Array, inputs: Array) -> Array:
        """What one model makes of these rows, in evaluation mode."""
        return self.fetch(main_output(self._evaluated(w, inputs)).float())

    def mean_loss(self, w: Array, inputs: Array, targets: Array) -> float:
        outputs = self._evaluated(w, inputs)
        return float(loss_of(outputs, self._tensor(targets), self.loss, bool(self.probabilities)))

    def gives_probabilities(self, inputs: Array) -> bool:
        with torch.enable_grad(), mode(self.module, training=False):
            return are_probabilities(self.module(self._tensor(inputs)))

    def _evaluated(self, w: Array, inputs: Array) -> Any:
        with torch.no_grad(), mode(self.module, training=False):
            named = self._named(self._cast(self.packing.split(self.place(w.copy()))))
            return functional_call(self.holder, named, (self._tensor(inputs), lambda outputs: outputs))

    def differentiate(self, w: Any, inputs: Any, targets: Any, out: Any, rate: float | None) -> Any:
        views = self.packing.split(w)
        tensors = self._cast(views)
        for index in self.statistics:  # autograd would take a write to any view of w for a write to all
            tensors[index] = tensors[index].clone()
        for index in self.parameters:
            tensors[index] = tensors[index].detach().requires_grad_()
        addresses = [tensor.data_ptr() for tensor in tensors]
        with torch.enable_grad():
            if w.ndim > 1:
                loss = vmap(self._loss_of, randomness="different")(self._named(tensors), inputs, targets)
                loss.sum().backward()
            else:
                loss = self._loss_of(self._named(tensors), inputs, targets, backward=True)
        outs = self.packing.split(out) if rate is None else views
        for view, target, source in zip(views, outs, self.sources, strict=True):
            tensor = tensors[source]
            if source in self.statistics or tensor.data_ptr() != addresses[source]:  # or `.data` was assigned
                view.copy_(tensor.detach())
            self.deliver(tensor, tensor.grad if tensor.is_leaf else None, target, rate)
        return loss.detach()

    def deliver(self, tensor: Any, gradient: Any, target: Any, rate: float | None) -> None:
        """Write a tensor's gradient, or subtract that times a rate."""
        if rate is None:
            target.zero_() if gradient is None else target.copy_(gradient.to_dense())
        elif gradient is not None:
            target.sub_(gradient.to_dense().to(target.dtype) * rate)

    def _loss_of(self, named: dict[str, Any], inputs: Any, targets: Any, backward: bool = False) -> Any:
        def finish(outputs: Any) -> Any:
            if self.probabilities is None:
                self.probabilities = self.loss is None and are_probabilities(outputs)
            loss = loss_of(outputs, targets, self.loss, self.probabilities)
            if backward:
                loss.sum().backward()
            return loss

        return functional_call(self.holder, named, (inputs, finish), tie_weights=len(self.distinct) < len(self.tensors))

    def _cast(self, views: Sequence[Any]) -> list[Any]:
        return [view.to(own.dtype) for view, own in zip(views, self.tensors, strict=True)]

    def _named(self, tensors: Sequence[Any]) -> dict[str, Any]:
        return {f"held.{self.packing.names[index]}": tensors[index] for index in self.distinct}

    def _rows(self, data: Any, clients: int | slice, rows: int) -> Any:
        return self._tensor(data[clients, :rows] if isinstance(data, np.ndarray) else data[clients])

    def _tensor(self, data: Any) -> Any:
        """On the module's device and in its precision, also inside a dict, list or tuple."""
        if isinstance(data, Mapping):
            return {key: self._tensor(value) for key, value in data.items()}
        if type(data) in (list, tuple):
            return type(data)(map(self._tensor, data))
        if isinstance(data, np.ndarray):
            data = torch.from_numpy(data if data.flags.writeable else data.copy())
        if not torch.is_tensor(data):
            return data
        return data.to(self.device, self.tensors[self.parameters[0]].dtype if data.is_floating_point() else None)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        if not self.draws:
            yield
            return
        on_cpu = self.device.type == "cpu"
        with torch.random.fork_rng([] if on_cpu else [self.device], device_type=self.device.type):
            torch.default_generator.manual_seed(seed) if on_cpu else torch.manual_seed(seed)
            yield


@contextmanager
def mode(module: Any, training: bool) -> Iterator[None]:
    before = [(part, part.training) for part in module.modules()]
    module.train(training)
    try:
        yield
    finally:
        for part, was in before:
            part.training = was


@contextmanager
def _lone_rows_pass(module: Any) -> Iterator[None]:
    """A BatchNorm that gets one value for each channel has no variance, so it uses its running statistics."""

    def before(norm: Any, inputs: Any) -> None:
        if inputs[0].numel() == inputs[0].shape[1]:
            stack.enter_context(mode(norm, training=False))

    with ExitStack() as stack:
        for part in module.modules() if module is not None else ():
            if isinstance(part, torch.nn.modules.batchnorm._BatchNorm):
                stack.enter_context(part.register_forward_pre_hook(before))
        yield


class Watched(LocalOptimizer):
    """A torch optimiser, whose settings are read at each step, since a schedule may change them."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.pace = optimizer, Pace()
        self.is_sgd = type(optimizer) is torch.optim.SGD and len(set(self._settings())) == 1

    def _settings(self) -> list[tuple[Any, ...]]:
        names = ("lr", "momentum", "dampening", "nesterov")
        return [tuple(float(group.get(name, 0)) for name in names) for group in self.optimizer.param_groups]

    def count(self) -> None:
        self.pace.advance(*self._settings()[0][: None if self.is_sgd else 1])

    def step(self, w: Vectors, gradient: Vectors) -> None:
        self.count()
        self.optimizer.step()


class FromFactory(Watched):
    """The user's optimiser, on the parameters of a block of one. Settings given beside it override its own."""

    def __init__(self, plan: Plan, learner: Learner, w: Any) -> None:
        if not isinstance(learner, TorchLearner):
            raise InvalidValueError("A torch optimiser needs a torch module. Other models take 'sgd' or 'adam'.")
        self.learner, self.views = learner, learner.packing.split(w[0])
        optimizer = plan.optimizer([self.views[index].requires_grad_() for index in learner.parameters])
        for name in plan.model_fields_set.intersection(("lr", "momentum", "weight_decay")):
            for group in optimizer.param_groups:
                group[name] = getattr(plan, name)
        super().__init__(optimizer)

    def step(self, w: Vectors, gradient: Vectors) -> None:
        gradients = self.learner.packing.split(gradient[0])
        for index in self.learner.parameters:
            self.views[index].grad = gradients[index]
        super().step(w, gradient)
        with torch.no_grad():
            for index, source in enumerate(self.learner.sources):
                if index != source:
                    self.views[index].copy_(self.views[source])
