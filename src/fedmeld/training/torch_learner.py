"""Gradients of any torch module, for a block of clients at once where `torch.func.vmap` can run it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch.func import functional_call, vmap

from fedmeld.errors import InvalidValueError
from fedmeld.models.tensors import Array
from fedmeld.steps.clients import Vectors
from fedmeld.training.learner import Batch, Learner
from fedmeld.training.optimizers import LocalOptimizer, Pace
from fedmeld.training.packing import Packing

Loss = Callable[[Any, Any], Any]


def usual_loss(outputs: Any, targets: Any) -> Any:
    """Cross-entropy for integer targets (binary for a single output), and else the mean squared error."""
    if targets.is_floating_point():
        return torch.nn.functional.mse_loss(outputs.reshape(targets.shape), targets.to(outputs.dtype))
    if outputs.numel() == targets.numel():
        logits = outputs.reshape(targets.shape)
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, targets.to(outputs.dtype))
    return torch.nn.functional.cross_entropy(outputs, targets.long())


class TorchLearner(Learner):
    """Runs the module with the block's tensors in place of its own, which it leaves as they are."""

    def __init__(self, module: Any, packing: Packing, loss: Loss | None = None) -> None:
        self.module, self.packing, self.loss = module, packing, loss or usual_loss
        self.batched, self.draws = False, True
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

    def descend(self, w: Any, direction: Any, rate: float) -> None:
        w.add_(direction, alpha=-rate)

    def gradient(self, w: Any, batch: Batch, out: Any) -> Array:
        losses, first = [], 0
        with self.seeded(batch.seed):
            # A loss or a BatchNorm may look across a batch, so padding must not reach it.
            for rows, run in groupby(batch.counts.tolist()):
                last = first + len(list(run))
                for at in [slice(first, last)] if self.batched and last - first > 1 else range(first, last):
                    inputs, targets = (self._rows(data, at, rows) for data in (batch.inputs, batch.targets))
                    with _lone_rows_pass(self.module if rows == 1 else None):
                        losses.append(self._differentiate(w[at], inputs, targets, out[at]).reshape(-1))
                first = last
        return self.fetch(torch.cat(losses).float())

    def outputs(self, w: Array, inputs: Array) -> Array:
        """What one model makes of these rows, in evaluation mode."""
        with torch.no_grad(), mode(self.module, training=False):
            named = self._named(self._cast(self.packing.split(self.place(w.copy()))))
            return self.fetch(functional_call(self.module, named, self._tensor(inputs)).float())

    def _differentiate(self, w: Any, inputs: Any, targets: Any, out: Any) -> Any:
        views = self.packing.split(w)
        tensors = self._cast(views)
        for index in self.statistics:  # autograd would take a write to any view of w for a write to all
            tensors[index] = tensors[index].clone()
        for index in self.parameters:
            tensors[index] = tensors[index].detach().requires_grad_()
        loss_of = vmap(self._loss_of, randomness="different") if w.ndim > 1 else self._loss_of
        with torch.enable_grad():
            loss = loss_of(self._named(tensors), inputs, targets)
            found = torch.autograd.grad(loss.sum(), [tensors[index] for index in self.parameters], allow_unused=True)
        gradients = dict(zip(self.parameters, found, strict=True))
        for view, target, source in zip(views, self.packing.split(out), self.sources, strict=True):
            target.zero_() if gradients.get(source) is None else target.copy_(gradients[source])
            if source in self.statistics:
                view.copy_(tensors[source])
        return loss.detach()

    def _loss_of(self, named: dict[str, Any], inputs: Any, targets: Any) -> Any:
        tied = len(self.distinct) < len(self.tensors)
        return self.loss(functional_call(self.module, named, inputs, tie_weights=tied), targets).mean()

    def _cast(self, views: Sequence[Any]) -> list[Any]:
        return [view.to(own.dtype) for view, own in zip(views, self.tensors, strict=True)]

    def _named(self, tensors: Sequence[Any]) -> dict[str, Any]:
        return {self.packing.names[index]: tensors[index] for index in self.distinct}

    def _rows(self, data: Any, clients: int | slice, rows: int) -> Any:
        return self._tensor(data[clients][:rows] if isinstance(clients, int) else data[clients, :rows])

    def _tensor(self, data: Any) -> Any:
        if isinstance(data, np.ndarray):
            data = torch.from_numpy(data if data.flags.writeable else data.copy())
        own = self.tensors[self.parameters[0]]
        return data.to(self.device, own.dtype if data.is_floating_point() else None)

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
    """The user's optimiser, on the parameters of a block of one."""

    def __init__(self, factory: Callable[[list[Any]], Any], learner: Learner, w: Any) -> None:
        if not isinstance(learner, TorchLearner):
            raise InvalidValueError("A torch optimiser needs a torch module. Other models take 'sgd' or 'adam'.")
        self.learner, self.views = learner, learner.packing.split(w[0])
        super().__init__(factory([self.views[index].requires_grad_() for index in learner.parameters]))

    def step(self, w: Vectors, gradient: Vectors) -> None:
        gradients = self.learner.packing.split(gradient[0])
        for index in self.learner.parameters:
            self.views[index].grad = gradients[index]
        super().step(w, gradient)
        with torch.no_grad():
            for index, source in enumerate(self.learner.sources):
                if index != source:
                    self.views[index].copy_(self.views[source])
