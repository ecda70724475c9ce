"""Server optimisers. All act on the rule's delta Δ, never on the weights."""

import numpy as np

from fedmeld.models.tensors import Array
from fedmeld.specs.base import Beta, Positive
from fedmeld.steps.base import Optimizer, State


class SGD(Optimizer):
    """x ← x + ηΔ. With the default rate of 1, the same as no optimiser."""

    elementwise = True

    def direction(self, delta: Array, state: State, round: int) -> Array:
        return delta


class Momentum(Optimizer):
    """FedAvgM: v ← βv + Δ; x ← x + ηv, or x + η(βv + Δ) with `nesterov`.

    Keeps one model of state. Hsu et al., 2019.
    """

    beta: Beta = 0.9
    lr: Positive = 1.0
    nesterov: bool = False

    slots = ("v",)
    elementwise = True

    def direction(self, delta: Array, state: State, round: int) -> Array:
        state["v"] *= self.beta
        state["v"] += delta
        return self.beta * state["v"] + delta if self.nesterov else state["v"]


class Adam(Optimizer):
    """FedAdam: m ← β₁m + (1 − β₁)Δ; v ← β₂v + (1 − β₂)Δ²; x ← x + ηm / (√v + τ).

    Keeps two models of state. Reddi et al., 2021, but v starts at zero. As there, m and v get no
    bias correction unless it is asked for.
    """

    lr: Positive = 0.01
    beta1: Beta = 0.9
    beta2: Beta = 0.99
    tau: Positive = 1e-3
    bias_correction: bool = False

    slots = ("m", "v")
    elementwise = True

    def direction(self, delta: Array, state: State, round: int) -> Array:
        m, v = state["m"], state["v"]
        _average_in(m, delta, self.beta1)
        self._update_variance(v, delta * delta)
        if self.bias_correction:
            m, v = m / (1 - self.beta1 ** (round + 1)), v / (1 - self.beta2 ** (round + 1))
        return _normalised(m, v, self.tau)

    def _update_variance(self, v: Array, squares: Array) -> None:
        _average_in(v, squares, self.beta2)


class Yogi(Adam):
    """FedYogi: as Adam, with v ← v − (1 − β₂)Δ² sign(v − Δ²).

    Keeps two models of state. Reddi et al., 2021, but v starts at zero.
    """

    def _update_variance(self, v: Array, squares: Array) -> None:
        v -= (1 - self.beta2) * squares * np.sign(v - squares)


class Adagrad(Optimizer):
    """FedAdagrad: v ← v + Δ²; x ← x + ηΔ / (√v + τ).

    Keeps one model of state. Reddi et al., 2021, but v starts at zero.
    """

    lr: Positive = 0.01
    tau: Positive = 1e-3

    slots = ("v",)
    elementwise = True

    def direction(self, delta: Array, state: State, round: int) -> Array:
        state["v"] += delta * delta
        return _normalised(delta, state["v"], self.tau)


def _average_in(average: Array, values: Array, beta: float) -> None:
    average *= beta
    average += (1 - beta) * values


def _normalised(m: Array, v: Array, tau: float) -> Array:
    scale: Array = np.sqrt(v)
    scale += tau
    np.divide(m, scale, out=scale)
    return scale
