"""A torch module's gradients for a block of clients on the processor, with large linear layers on our own kernels.

torch would form such a layer's gradient, transposed, and then copy it. Here the backward pass only keeps its two
small factors, and their product goes straight to where it is wanted.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.func import vmap

from fedmeld.client.losses import Loss
from fedmeld.client.packing import Packing
from fedmeld.client.torch_learner import TorchLearner
from fedmeld.simulation.models import dense

LARGE_LAYER = 8192
"""With fewer weights, the detour costs more than it saves."""

Keep = Callable[[Any, Any, Any], None]


class BlockLearner(TorchLearner):
    def __init__(self, module: Any, packing: Packing, loss: Loss | None) -> None:
        super().__init__(module, packing, loss)
        self.factors: dict[int, list[tuple[Any, Any]]] = defaultdict(list)
        self.layers = [part for part in module.modules() if type(part) is nn.Linear and "forward" not in vars(part)]
        self.layers = [layer for layer in self.layers if layer.weight.numel() >= LARGE_LAYER]

    def descend(self, w: Any, direction: Any, rate: float) -> None:
        dense.descend(w.numpy(), direction.numpy(), rate)

    def differentiate(self, w: Any, inputs: Any, targets: Any, out: Any, rate: float | None) -> Any:
        layers = self.layers if w.ndim > 1 else []
        for layer in layers:
            layer.forward = partial(self._forward, layer)
        try:
            return super().differentiate(w, inputs, targets, out, rate)
        finally:
            for layer in layers:
                del layer.forward
            self.factors.clear()

    def deliver(self, tensor: Any, gradient: Any, target: Any, rate: float | None) -> None:
        uses = self.factors.get(id(tensor), [])
        if gradient is None and len(uses) == 1:
            return dense.weight_gradient(uses[0][0].numpy(), uses[0][1].numpy(), target.numpy(), rate)
        for error, inputs in uses:  # a weight that serves in several places
            gradient = error.mT @ inputs + (0 if gradient is None else gradient)
        return super().deliver(tensor, gradient, target, rate)

    def _forward(self, layer: Any, input: Any) -> Any:
        if torch.is_autocast_enabled("cpu") or not layer.weight.dtype == input.dtype == torch.float32:
            return nn.Linear.forward(layer, input)
        outputs = _OutOfVmap.apply(input, layer.weight, self._keep)
        return outputs if layer.bias is None else outputs + layer.bias

    def _keep(self, weight: Any, error: Any, inputs: Any) -> None:
        self.factors[id(weight)].append((error, inputs))


class _OutOfVmap(torch.autograd.Function):  # type: ignore[misc]
    """Only its rule for `vmap` runs, which gets the tensors with their axis of clients."""

    @staticmethod
    def setup_context(*_: Any) -> None: ...

    @staticmethod
    def vmap(_: Any, axes: tuple[int | None, ...], inputs: Any, weight: Any, keep: Keep) -> tuple[Any, int]:
        if axes[:2] != (0, 0) or not weight.is_leaf or weight.stride(2) != 1:  # such as a pruned weight
            return vmap(nn.functional.linear, axes[:2])(inputs, weight), 0
        rows = inputs.reshape(len(inputs), math.prod(inputs.shape[1:-1]), weight.shape[2]).contiguous()
        return _Product.apply(rows, weight, keep).reshape(*inputs.shape[:-1], weight.shape[1]), 0


class _Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, inputs: Any, weight: Any, keep: Keep) -> Any:
        context.save_for_backward(inputs if weight.requires_grad else None)
        context.weight, context.keep = weight, keep  # a saved tensor may come back as another object
        return torch.from_numpy(dense.forward(inputs.detach().numpy(), weight.detach().numpy()))

    @staticmethod
    def backward(context: Any, error: Any) -> tuple[Any, None, None]:
        weight, error = context.weight, error.contiguous()
        if weight.requires_grad:
            context.keep(weight, error, context.saved_tensors[0].detach().contiguous())
        if not context.needs_input_grad[0]:
            return None, None, None
        return torch.from_numpy(dense.backward(error.numpy(), weight.detach().numpy())), None, None
