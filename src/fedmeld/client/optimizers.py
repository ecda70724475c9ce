"""Local optimisers, and the count of their steps that SCAFFOLD and FedNova need."""

from abc import ABC, abstractmethod

from fedmeld.client.learner import Learner
from fedmeld.client.plan import Plan
from fedmeld.steps.clients import Vectors


class Pace:
    """How far SGD has carried a constant gradient of one: K without the rate, and Kη with it."""

    def __init__(self) -> None:
        self.steps = self.reach = self._velocity = 0.0

    def advance(self, lr: float, momentum: float = 0, dampening: float = 0, nesterov: bool = False) -> None:
        self._velocity = momentum * self._velocity + (1 - dampening if momentum and self.steps else 1)
        move = 1 + momentum * self._velocity if nesterov else self._velocity
        self.steps += move
        self.reach += lr * move


class LocalOptimizer(ABC):
    """Lasts for one block's training in one round."""

    pace: Pace
    is_sgd: bool
    is_plain = False
    """Whether a step only subtracts the rate times the gradient."""

    @abstractmethod
    def step(self, w: Vectors, gradient: Vectors) -> None:
        """Move the block's first clients. May use up the gradient."""


class BuiltIn(LocalOptimizer):
    """SGD and Adam as torch defines them."""

    def __init__(self, plan: Plan, learner: Learner, w: Vectors) -> None:
        self.plan, self.learner, self.pace, self.is_sgd = plan, learner, Pace(), plan.optimizer == "sgd"
        self.moments = [learner.zeros_like(w) for _ in range(bool(plan.momentum) if self.is_sgd else 2)]
        self.is_plain = not (self.moments or plan.weight_decay)

    def step(self, w: Vectors, gradient: Vectors) -> None:
        plan, trainable = self.plan, self.learner.trainable
        self.pace.advance(plan.lr, plan.momentum if self.is_sgd else 0)
        if plan.weight_decay:
            gradient += plan.weight_decay * (w if trainable is None else w * trainable)
        moments = [moment[: len(w)] for moment in self.moments]
        if not self.is_sgd:
            gradient = self._adam(gradient, *moments)
        elif moments:
            moments[0] *= plan.momentum
            moments[0] += gradient
            gradient[...] = moments[0]
        self.learner.descend(w, gradient, plan.lr)

    def _adam(self, gradient: Vectors, m: Vectors, v: Vectors) -> Vectors:
        m += 0.1 * (gradient - m)
        v += 0.001 * (gradient * gradient - v)
        return m / (1 - 0.9**self.pace.steps) / ((v / (1 - 0.999**self.pace.steps)) ** 0.5 + 1e-8)
