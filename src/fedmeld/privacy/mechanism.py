"""What a run may release. Every strategy has a `Privacy`, so no caller needs to ask whether a run is private."""

import hashlib
import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedmeld.errors import BudgetError, StrategyError
from fedmeld.models.tensors import Array
from fedmeld.privacy import accounting
from fedmeld.privacy.accounting import Ledger
from fedmeld.privacy.clipping import adapted, clip_factors
from fedmeld.privacy.randomness import cipher_stream

_NO_NOISE = (0.0, 1.0)


class Privacy:
    """None at all: everything may be released, and nothing is counted."""

    delta: float | None = None
    releases_metrics = True
    """Whether the clients' averaged metrics may be shown and saved."""
    fixed_size = False
    """Whether a round's size is fixed beforehand, and the round is released however few reply."""

    @property
    def draws_in_secret(self) -> bool:
        """Whether the guarantee rests on nobody learning who was drawn for a round."""
        return False

    def withhold[T](self, raw: T, instead: T) -> T:
        """What may be released: something that came from the clients without noise, or what stands in for it."""
        return raw

    def secret(self, purpose: str, round: int) -> int | None:
        """A 128-bit key, for a draw that nobody must be able to predict."""
        return None

    def check_statistics(self, name: str) -> None:
        """Raise if the model may not have a running statistic such as this one."""

    def check_preview(self) -> None:
        """Raise if a round may not be computed without being counted."""

    def check_accountant(self) -> None:
        """Raise now if `epsilon` would later lack its library."""

    def caution(self, size: int, clients: float) -> str | None:
        """What to say before the first round of that many clients and parameters."""
        return None

    def check_budget(self, ledger: Ledger, drawn: bool) -> None:
        """Raise if one more release would overspend. `drawn` is whether the server's own sampler chose the round."""

    def charged(self, ledger: Ledger, drawn: bool) -> Ledger:
        """The ledger after one more release."""
        return ledger

    def voided(self, ledger: Ledger) -> Ledger:
        """The ledger after the release of a model that this mechanism did not make."""
        return ledger

    def epsilon(self, ledger: Ledger, delta: float | None = None) -> float:
        return math.inf

    def describe(self, epsilon: float) -> str:
        """What has been spent, for a log line, or nothing."""
        return ""


NO_PRIVACY = Privacy()


@dataclass(frozen=True)
class Gaussian(Privacy):
    """Gaussian noise on a sum of clipped deltas. The settings are those of `private_mean`."""

    clip: float
    noise_multiplier: float | None
    budget: float | None
    rounds: int | None
    quantile: float | None
    freeze_buffers: bool
    insecure_noise_seed: int | None
    sampling_rate: float
    delta: float = 1e-5
    releases_metrics: bool = False

    fixed_size = True

    @property
    def draws_in_secret(self) -> bool:
        return self.sampling_rate < 1

    @property
    def multiplier(self) -> float:
        """z: as given, or the least that keeps to the budget at the sampler's rate."""
        if self.budget is not None and self.rounds is not None:
            return accounting.noise_multiplier(self.budget, self.delta, self.rounds, self.sampling_rate)
        return 1.0 if self.noise_multiplier is None else self.noise_multiplier

    def clip_factors(self, norms: Array, state: dict[str, Array]) -> Array:
        return clip_factors(norms, float(state.get("bound", self.clip)))

    def noise(
        self, factors: Array, size: float, state: dict[str, Array], round: int
    ) -> Callable[[int, int], Array] | None:
        """The noise for each range of a mean over `size` clients. An adaptive bound in the state moves on."""
        bound, multiplier = float(state.get("bound", self.clip)), self.multiplier
        if self.quantile is not None:
            # The count of unclipped deltas is released too, and takes its part of the same budget.
            spread = max(size / 20, multiplier) if multiplier else 0.0
            noise = spread * cipher_stream(self.secret("count", round)).standard_normal()
            state["bound"] = adapted(bound, 0.5 + (np.sum((factors == 1) - 0.5) + noise) / size, self.quantile)
            multiplier = multiplier and (multiplier**-2 - (2 * spread) ** -2) ** -0.5
        key, deviation = self.secret("noise", round), multiplier * bound / size
        return (
            (lambda start, stop: cipher_stream(key, start).normal(0, deviation, stop - start)) if multiplier else None
        )

    def withhold[T](self, raw: T, instead: T) -> T:
        return instead

    def secret(self, purpose: str, round: int) -> int:
        if self.insecure_noise_seed is None:
            return secrets.randbits(128)
        label = f"{self.insecure_noise_seed} {purpose} {round}".encode()
        return int.from_bytes(hashlib.blake2b(label, digest_size=16).digest())

    def check_statistics(self, name: str) -> None:
        if not self.freeze_buffers:
            raise StrategyError(
                f"Statistics such as {name!r} would be released without noise. "
                "Use GroupNorm instead of BatchNorm, leave them on the clients with personal('norm'), "
                "or keep the server's values with private_mean(freeze_buffers=True)."
            )

    def check_preview(self) -> None:
        if self.insecure_noise_seed is None:
            raise StrategyError("A preview of a private round would be a release that the ledger does not count.")

    def check_accountant(self) -> None:
        accounting.load_library()

    def caution(self, size: int, clients: float) -> str | None:
        multiplier = self.multiplier
        ratio = multiplier * math.sqrt(size) / clients
        if ratio <= 1:
            return None
        return (
            f"With {clients:g} clients a round, {size:,} parameters and a noise multiplier of {multiplier:.3g}, "
            f"each round's noise has length {ratio * self.clip:.3g}, {ratio:.3g} times the longest possible signal "
            f"({self.clip:g}), and may swamp it. They would be equal at {math.ceil(ratio * clients):,} clients a round."
        )

    def check_budget(self, ledger: Ledger, drawn: bool) -> None:
        if self.budget is None or self.rounds is None:
            return
        after = self.charged(ledger, drawn)
        as_planned = after.keys() == {(self.multiplier, self.sampling_rate)} and sum(after.values()) <= self.rounds
        if not as_planned and (spent := self.epsilon(after)) > self.budget:
            hint = "" if drawn or self.sampling_rate == 1 else " Sampling counts only if server.select drew the round."
            raise BudgetError(
                f"Another round would bring ε to {spent:.4g} at δ = {self.delta:g}, "
                f"over the budget of {self.budget:g}.{hint}"
            )

    def charged(self, ledger: Ledger, drawn: bool) -> Ledger:
        kind = self.multiplier, self.sampling_rate if drawn else 1.0
        return {**ledger, kind: ledger.get(kind, 0) + 1}

    def voided(self, ledger: Ledger) -> Ledger:
        return {**ledger, _NO_NOISE: 1}

    def epsilon(self, ledger: Ledger, delta: float | None = None) -> float:
        return accounting.epsilon(ledger, self.delta if delta is None else delta)

    def describe(self, epsilon: float) -> str:
        return f"ε = {epsilon:.4g} at δ = {self.delta:g}"
