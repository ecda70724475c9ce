"""Client algorithms inside the user's own torch loop, by a hook on the optimiser's step."""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fedmeld.client.loop import Clients, correct, mapped, require_sgd
from fedmeld.client.torch_learner import TorchLearner, Watched
from fedmeld.errors import InvalidValueError, StrategyError
from fedmeld.models.containers import flatten
from fedmeld.steps.clients import ClientAlgorithm, Trained


class OwnLoop:
    def __init__(self, block: Clients, optimizer: Any) -> None:
        assert isinstance(block.learner, TorchLearner)
        # Opacus's optimiser clips and adds noise, and then steps the one that it wraps.
        optimizer = getattr(optimizer, "original_optimizer", optimizer)
        self.block, self.learner, self.watched = block, block.learner, Watched(optimizer)
        tensors, packing = self.learner.tensors, block.packing
        for index, first in packing.ties.items():
            if tensors[index] is not tensors[first] and first in packing.places and tensors[first].requires_grad:
                names = f"{packing.names[first]!r} and {packing.names[index]!r}"
                raise InvalidValueError(f"The server has one tensor for {names}. Tie them in this module too.")
        frozen = (index for index, first in enumerate(packing.firsts) if first in packing.frozen)
        self.frozen = [tensors[index] for index in frozen if isinstance(tensors[index], torch.nn.Parameter)]
        for algorithm in block.algorithms:
            if algorithm.needs_gradient:
                raise StrategyError(f"{algorithm.name} takes gradients of its own, so it needs Client.fit.")
        require_sgd(block.algorithms, self.watched)
        self.corrects = any(type(step).correct is not ClientAlgorithm.correct for step in block.algorithms)
        self.held = mapped([step.hold(block) for step in block.algorithms], self.learner.place)
        self.w, self.gradient = self.learner.place(np.zeros((2, *block.start.shape), block.start.dtype))

    @contextmanager
    def hooked(self) -> Iterator[None]:
        if any(algorithm.counts_steps for algorithm in self.block.algorithms):
            self.watched.optimizer.state.clear()  # last round's momentum would be taken for this round's gradients
        versions = [tensor._version for tensor in self.frozen]
        with self.watched.optimizer.register_step_pre_hook(self._before_step):
            yield
        if any(t.requires_grad and t._version != version for t, version in zip(self.frozen, versions, strict=True)):
            raise InvalidValueError("The loop changed a parameter that the server holds frozen. Freeze it here too.")

    def trained(self) -> Trained:
        pace, w = self.watched.pace, self.learner.packing.pack(flatten(self.learner.module).tensors)
        if not pace.steps:
            raise StrategyError("The optimiser that was given took no step inside the `with` block.")
        held = mapped(self.held, self.learner.fetch)
        return Trained(w[None], np.array([pace.steps]), np.array([pace.reach]), ChainMap(*held), None, held)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if getattr(optimizer, "found_inf", False):  # a GradScaler tells a fused optimiser to skip this step
            return None
        self.watched.notice()
        require_sgd(self.block.algorithms, self.watched)
        self.watched.count()
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if closure is None:
            self._correct()
            return None

        def corrected() -> Any:  # with a closure, as under Lightning, the gradients come only now
            loss = closure()
            self._correct()
            return loss

        return (optimizer,), kwargs | {"closure": corrected}

    def _correct(self) -> None:
        for tensor in self.frozen:
            tensor.grad = None
        if not self.corrects:
            return
        tensors, packing = self.learner.tensors, self.learner.packing
        weights, gradients = packing.split(self.w[0]), packing.split(self.gradient[0])
        scale = getattr(self.watched.optimizer, "grad_scale", None)  # a fused optimiser divides by it in its step
        with torch.no_grad():
            for index, gradient in gradients.items():
                weights[index].copy_(tensors[index])
                gradient.zero_() if (own := tensors[index].grad) is None else gradient.copy_(own.to_dense())
            if scale is not None:
                self.gradient /= scale
            correct(self.block.algorithms, self.gradient, self.w, self.held)
            if scale is not None:
                self.gradient *= scale
            for index, gradient in gradients.items():
                if tensors[index].requires_grad:
                    tensors[index].grad = gradient.to(tensors[index].dtype, copy=True)
