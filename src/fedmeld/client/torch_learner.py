"""Gradients of any torch module, for a block of clients at once where `torch.func.vmap` can run it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch
from torch.func import functional_call, vmap

from fedmeld.client.learner import Batch, Learner
from fedmeld.client.losses import Loss, Objective, are_probabilities, main_output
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

    def forward(self, inputs: Any, targets: Any, then: Callable[[Any], Any]) -> Any:
        if inputs is None:
            return then(self.held(**targets))
        return then(self.held(*inputs) if isinstance(inputs, tuple) else self.held(inputs))


class TorchLearner(Learner):
    """Runs the module with the block's tensors in place of its own, which it leaves as they are."""

    def __init__(self, module: Any, packing: Packing, loss: Loss | None = None) -> None:
        self.module, self.packing, self.objective = module, packing, Objective(loss)
        self.holder, self.batched, self.draws = _Holder(unwrapped(module)), False, True
        own = module.state_dict(keep_vars=True)
        self.tensors = [own[name] for name in packing.names]
        # A tie that the server does not know has two places in the vector. The first stands for both.
        first: dict[int, int] = {}
        self.sources = {index: first.setdefault(id(self.tensors[index]), index) for index in sorted(packing.order)}
        self.parameters = [index for index in first.values() if self.tensors[index].requires_grad]
        self.statistics = {index for index in first.values() if not isinstance(self.tensors[index], torch.nn.Parameter)}
        if not self.parameters:
            raise InvalidValueError("The module has no parameter that requires a gradient and is not frozen.")
        self.device = self.tensors[self.parameters[0]].device
        self._find_paths()
        if not all(self.tensors[index].requires_grad for index in packing.order):
            self.trainable = self.place(packing.pack([np.array(tensor.requires_grad) for tensor in self.tensors]))

    def _find_paths(self) -> None:
        """Where the holder has each tensor. A layer that is used twice is set once."""
        firsts = {id(tensor): first for tensor, first in zip(self.tensors, self.packing.firsts, strict=True)}
        self.paths: dict[str, int] = {}
        self.constants: dict[str, Any] = {}
        for prefix, part in self.holder.named_modules():
            for path, tensor in chain(*(f(prefix, False, False) for f in (part.named_parameters, part.named_buffers))):
                if (first := firsts.get(id(tensor))) in self.sources:
                    self.paths[path] = self.sources[first]
                elif first is not None and (tensor.requires_grad or not isinstance(tensor, torch.nn.Parameter)):
                    self.constants[path] = tensor.detach() if tensor.requires_grad else tensor.clone()
        self.extra_states = set(self.sources.values()).difference(self.paths.values())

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
        return float(self.objective(outputs, self.placed(targets)))

    def gives_probabilities(self, inputs: Array) -> bool:
        with torch.enable_grad(), mode(self.module, training=False):
            return are_probabilities(self.module(self.placed(inputs)))

    def _evaluated(self, w: Array, inputs: Array) -> Any:
        with torch.no_grad(), mode(self.module, training=False):
            tensors = self.cast(self.packing.split(self.place(w.copy())))
            return self.call(tensors, self.placed(inputs), None, lambda outputs: outputs)

    def differentiate(self, w: Any, inputs: Any, targets: Any, out: Any, rate: float | None) -> Any:
        views = self.packing.split(w)
        tensors = self.cast(views)
        for index in self.statistics:  # autograd would take a write to any view of w for a write to all
            tensors[index] = tensors[index].clone()
        for index in self.parameters:
            tensors[index] = tensors[index].detach().requires_grad_()
        addresses = {index: tensor.data_ptr() for index, tensor in tensors.items()}
        with torch.enable_grad():
            if w.ndim > 1:
                loss = vmap(self._loss_of, randomness="different")(tensors, inputs, targets)
                loss.sum().backward()
            else:
                loss = self._loss_of(tensors, inputs, targets, backward=True)
        for index in self.extra_states:
            tensors[index] = self.module.state_dict()[self.packing.names[index]]
        outs = self.packing.split(out) if rate is None else views
        for index, source in self.sources.items():
            tensor = tensors[source]
            if source in self.statistics or tensor.data_ptr() != addresses[source]:  # or `.data` was assigned
                views[index].copy_(tensor.detach())
            self.deliver(tensor, tensor.grad if tensor.is_leaf else None, outs[index], rate)
        return loss.detach()

    def deliver(self, tensor: Any, gradient: Any, target: Any, rate: float | None) -> None:
        """Write a tensor's gradient, or subtract that times a rate."""
        if rate is None:
            target.zero_() if gradient is None else target.copy_(gradient.to_dense())
        elif gradient is not None:
            target.sub_(gradient.to_dense().to(target.dtype) * rate)

    def call(self, tensors: Mapping[int, Any], inputs: Any, targets: Any, then: Callable[[Any], Any]) -> Any:
        """What `then` makes of the module's outputs with these tensors."""
        named = self.constants | {path: tensors[index] for path, index in self.paths.items()}
        return functional_call(self.holder, named, (inputs, targets, then), tie_weights=False)

    def _loss_of(self, tensors: Mapping[int, Any], inputs: Any, targets: Any, backward: bool = False) -> Any:
        def finish(outputs: Any) -> Any:
            loss = self.objective(outputs, targets, check=backward)
            if backward:
                loss.sum().backward()
            return loss

        return self.call(tensors, inputs, targets, finish)

    def cast(self, views: Mapping[int, Any]) -> dict[int, Any]:
        return {index: view.to(self.tensors[index].dtype) for index, view in views.items()}

    def _rows(self, data: Any, clients: int | slice, rows: int) -> Any:
        return self.placed(data[clients, :rows] if isinstance(data, np.ndarray) else data[clients])

    def placed(self, data: Any) -> Any:
        """On the module's device and in its precision, also inside a dict, list or tuple."""
        if isinstance(data, Mapping):
            return {key: self.placed(value) for key, value in data.items()}
        if type(data) in (list, tuple):
            return type(data)(map(self.placed, data))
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


def unwrapped(module: Any) -> Any:
    """Without the wrappers of DDP, `torch.compile` and Opacus, which watch the module's own tensors."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    children = dict(module.named_children())
    inner = [children[name] for name in ("_orig_mod", "_module") if name in children]
    ours = type(module).__module__.partition(".")[0] in ("torch", "opacus")
    return unwrapped(inner[0]) if inner and ours else module


@contextmanager
def fitting(module: Any) -> Iterator[None]:
    """A module left in evaluation mode trains as usual. Layers that the user froze in a training one stay frozen."""
    with ExitStack() as stack:
        if not module.training:
            stack.enter_context(mode(module, training=True))
        for part in module.modules():
            if isinstance(part, torch.nn.parallel.DistributedDataParallel) and part.process_group.size() > 1:
                raise InvalidValueError(
                    "fit trains in one process. Across several, use your loop in Client.correcting."
                )
            if vars(part).get("hooks_enabled"):  # Opacus's, which would keep a gradient for each row
                part.disable_hooks()
                stack.callback(part.enable_hooks)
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
        self.is_sgd = type(optimizer) is torch.optim.SGD
        self.notice()

    def notice(self) -> None:
        """A schedule may move the groups' rates apart at any step."""
        self.is_sgd &= len(set(self._settings())) == 1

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
        if not isinstance(learner := learner.bare(), TorchLearner):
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
            for index, source in self.learner.sources.items():
                if index != source:
                    self.views[index].copy_(self.views[source])
