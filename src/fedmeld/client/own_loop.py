"""Client algorithms inside the user's own torch loop, by a hook on the optimiser's step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fedmeld.client.loop import Clients, correct, require_sgd
from fedmeld.client.torch_learner import TorchLearner, Watched
from fedmeld.errors import StrategyError
from fedmeld.models.containers import flatten
from fedmeld.steps.clients import ClientAlgorithm, Trained


class OwnLoop:
    def __init__(self, block: Clients, optimizer: Any) -> None:
        assert isinstance(block.learner, TorchLearner)
        self.block, self.learner, self.watched = block, block.learner, Watched(optimizer)
        for algorithm in block.algorithms:
            if algorithm.needs_gradient:
                raise StrategyError(f"{algorithm.name} takes gradients of its own, so it needs Client.fit.")
        require_sgd(block.algorithms, self.watched)
        self.correcting = [step for step in block.algorithms if type(step).correct is not ClientAlgorithm.correct]
        self.held = {name: self.learner.place(array) for name, array in block.held(block.algorithms).items()}
        self.w, self.gradient = self.learner.place(np.zeros((2, *block.start.shape), block.start.dtype))

    @contextmanager
    def hooked(self) -> Iterator[None]:
        if any(algorithm.counts_steps for algorithm in self.block.algorithms):
            self.watched.optimizer.state.clear()  # last round's momentum would be taken for this round's gradients
        with self.watched.optimizer.register_step_pre_hook(self._before_step):
            yield

    def trained(self) -> Trained:
        pace, w = self.watched.pace, self.learner.packing.pack(flatten(self.learner.module).tensors)
        if not pace.steps:
            raise StrategyError("The optimiser that was given took no step inside the `with` block.")
        held = {name: self.learner.fetch(array) for name, array in self.held.items()}
        return Trained(w[None], np.array([pace.steps]), np.array([pace.reach]), held)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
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
        if not self.correcting:
            return
        learner = self.learner
        weights, gradients = learner.packing.split(self.w[0]), learner.packing.split(self.gradient[0])
        with torch.no_grad():
            for tensor, weight, gradient in zip(learner.tensors, weights, gradients, strict=True):
                weight.copy_(tensor)
                gradient.zero_() if tensor.grad is None else gradient.copy_(tensor.grad.to_dense())
            correct(self.correcting, self.gradient, self.w, self.held)
            for index in learner.parameters:
                learner.tensors[index].grad = gradients[index].to(learner.tensors[index].dtype, copy=True)
