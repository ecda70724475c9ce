"""Flower's own strategies, by their names and arguments, for both interfaces. Each only picks steps."""

from numbers import Real
from typing import Any

from fedmeld.errors import StrategyError
from fedmeld.flower.adapter import Adapter
from fedmeld.steps import clients, optimizers
from fedmeld.steps.base import Step
from fedmeld.steps.coordinate import Median, TrimmedMean
from fedmeld.strategy import StrategyLike


class _Unset(int):
    """Zero, as Flower's default number of malicious clients is, but not chosen by the user."""


UNSET: int = _Unset()


def tolerated(malicious: int) -> int | None:
    """Allowing for none would make the plain mean of some rules, so by default they allow for as many as they can."""
    return None if isinstance(malicious, _Unset) else malicious


class Preset(Adapter):
    """Makes its strategy from its attributes, which must be set before this is initialised."""

    def __init__(self, *usual: Any, **more: Any) -> None:
        super().__init__(self._steps(), *usual, **more)

    def _steps(self) -> StrategyLike:
        return "mean"


class FedAvgM(Preset):
    """The mean, then momentum on the server."""

    def __init__(
        self, *usual: Any, server_learning_rate: float = 1.0, server_momentum: float = 0.0, **more: Any
    ) -> None:
        self.server_learning_rate, self.server_momentum = server_learning_rate, server_momentum
        self.server_opt = server_momentum != 0 or server_learning_rate != 1
        super().__init__(*usual, **more)

    def _steps(self) -> StrategyLike:
        return (
            optimizers.Momentum(beta=self.server_momentum, lr=self.server_learning_rate) if self.server_opt else "mean"
        )


class FedAdam(Preset):
    """The mean, then Adam on the server. As in Flower, `eta_l` is only kept."""

    _optimizer = optimizers.Adam

    def __init__(
        self,
        *,
        eta: float = 0.1,
        eta_l: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.99,
        tau: float | None = None,
        bias_correction: bool = False,
        **more: Any,
    ) -> None:
        self.eta, self.eta_l, self.beta_1, self.beta_2 = eta, eta_l, beta_1, beta_2
        self.tau, self.bias_correction = self._usual_tau if tau is None else tau, bias_correction
        super().__init__(**more)

    def _steps(self) -> Step:
        return self._optimizer(
            lr=self.eta, beta1=self.beta_1, beta2=self.beta_2, tau=self.tau, bias_correction=self.bias_correction
        )


class FedYogi(FedAdam):
    """The mean, then Yogi on the server."""

    _optimizer = optimizers.Yogi

    def __init__(self, *, eta: float = 0.01, eta_l: float = 0.0316, tau: float = 1e-3, **more: Any) -> None:
        super().__init__(eta=eta, eta_l=eta_l, tau=tau, **more)


class FedAdagrad(Preset):
    """The mean, then Adagrad on the server."""

    def __init__(self, *, eta: float = 0.1, eta_l: float = 0.1, tau: float | None = None, **more: Any) -> None:
        self.eta, self.eta_l, self.tau = eta, eta_l, self._usual_tau if tau is None else tau
        super().__init__(**more)

    def _steps(self) -> Step:
        return optimizers.Adagrad(lr=self.eta, tau=self.tau)


class FedProx(Preset):
    """The mean, with μ sent to the clients under Flower's key."""

    def __init__(self, *usual: Any, proximal_mu: float = 0.0, **more: Any) -> None:
        self.proximal_mu = proximal_mu
        super().__init__(*usual, **more)

    def _steps(self) -> Step:
        return clients.FedProx(mu=self.proximal_mu)


class FedMedian(Preset):
    """The median of each coordinate."""

    def _steps(self) -> Step:
        return Median()


class FedTrimmedAvg(Preset):
    """The mean of each coordinate without the share `beta` at each end."""

    def __init__(self, *usual: Any, beta: float = 0.2, **more: Any) -> None:
        self.beta = beta
        super().__init__(*usual, **more)

    def _steps(self) -> Step:
        return trimming(self.beta)


def trimming(share: float) -> Step:
    """Flower's is always a share, whereas our step takes a whole number as a count."""
    return TrimmedMean(f=float(share) if isinstance(share, Real) else share)


def check_selects_by_krum(rule: Any, to_keep: int = 0) -> None:
    if to_keep or (rule is not None and getattr(rule, "__name__", "") not in ("aggregate_krum", "select_multikrum")):
        raise StrategyError("Bulyan selects by repeating Krum. For another rule, give MeldStrategy the steps.")
