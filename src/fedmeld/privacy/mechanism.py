"""What a run may release. Every strategy has a `Privacy`, so no caller needs to ask whether a run is private."""

import hashlib
import math
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmeld.errors import BudgetError, StrategyError
from fedmeld.models.tensors import Array
from fedmeld.privacy import accounting
from fedmeld.privacy.clipping import adapted, clip_factors
from fedmeld.privacy.randomness import cipher_stream
from fedmeld.privacy.spent import Spent

type Noise = Callable[[int, int], Array]
"""Gives the noise for a range of coordinates."""


@dataclass
class Books:
    """What a server lends the mechanism for one round, so that no noise is drawn before it is paid for."""

    spent: Spent
    pay: Callable[[Collection[str]], Spent]
    """Charge one release of these clients, save that, and give the new total."""
    secrets: dict[str, Any]
    """What the mechanism keeps between rounds. It is never saved."""
    clients: Collection[str] = ()
    """Those who count in the round, whatever they sent."""
    paid: bool = False


class Privacy:
    """None at all: everything may be released, and nothing is counted."""

    delta: float | None = None
    releases_metrics = True
    """Whether the clients' averaged metrics may be shown and saved."""
    fixed_size = False
    """Whether a round's size is fixed beforehand, and the round is released however few reply."""

    @property
    def guarantees(self) -> bool:
        """Whether there is a guarantee to keep. Noise that can be repeated can be subtracted, and gives none."""
        return False

    @property
    def needs_names(self) -> bool:
        """Whether it must recognise a client from round to round."""
        return False

    @property
    def draws_in_secret(self) -> bool:
        """Whether the guarantee rests on nobody learning who was drawn for a round."""
        return False

    def withhold[T](self, raw: T, instead: T) -> T:
        """What may be released: something that came from the clients without noise, or what stands in for it."""
        return raw

    def coarsened(self, time: str) -> str:
        """An ISO time as it may be saved. A round's length tells how many were drawn, so then only its date."""
        return time.partition("T")[0] if self.draws_in_secret else time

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

    def barred(self, spent: Spent, names: Collection[str]) -> dict[str, str]:
        """Those of the clients who may not be in the next release, with the reasons."""
        return {}

    def check_budget(self, spent: Spent, drawn: bool) -> None:
        """Raise if one more release would overspend. `drawn` is whether a fresh, secret draw chose the round."""

    def charged(self, spent: Spent, drawn: bool, clients: Collection[str]) -> Spent:
        """The total after one more release. Raises if it is not allowed."""
        return spent

    def voided(self, spent: Spent) -> Spent:
        """The total after the release of a model that this mechanism did not make."""
        return spent

    def is_voided_by(self, change: str, changed: Callable[[], bool], keeps_privacy: bool | None) -> bool:
        """Whether the caller's own change to a round ends the guarantee. Only the caller can know, and must say."""
        return False

    def epsilon(self, spent: Spent, delta: float | None = None) -> float:
        return self.would_be_epsilon(spent, delta) if self.guarantees else math.inf

    def would_be_epsilon(self, spent: Spent, delta: float | None = None) -> float:
        """What these releases cost if their noise is secret."""
        return math.inf

    def describe(self, epsilon: float) -> str:
        """A `would_be_epsilon` in words, for a log line, or nothing."""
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
    def guarantees(self) -> bool:
        return self.insecure_noise_seed is None

    @property
    def draws_in_secret(self) -> bool:
        return self.sampling_rate < 1

    @property
    def multiplier(self) -> float:
        """z: as given, or the least that keeps to the budget at the sampler's rate."""
        if self.budget is not None and self.rounds is not None:
            return accounting.noise_multiplier(self.budget, self.delta, self.rounds, self.sampling_rate)
        return 1.0 if self.noise_multiplier is None else self.noise_multiplier

    def typical_multiplier(self) -> float:
        """That of independent noise which would disturb training as much."""
        return self.multiplier

    def clip_factors(self, norms: Array, state: dict[str, Array]) -> Array:
        """0 for a zero delta, so that it differs in nothing from a silent client."""
        factors: Array = clip_factors(norms, float(state.get("bound", self.clip))) * (norms > 0)
        return factors

    def noise(
        self, factors: Array, size: float, length: int, state: dict[str, Array], round: int, books: Books | None
    ) -> Noise | None:
        """Charge a release, and give the noise for a mean over `size` clients. An adaptive bound moves on."""
        if books:
            barred = self.barred(books.spent, books.clients)
            books.spent, books.paid = books.pay([name for name in books.clients if name not in barred]), True
        bound, multiplier = float(state.get("bound", self.clip)), self.multiplier
        if self.quantile is not None:
            # The count of unclipped deltas is released too, and takes its part of the same budget.
            spread = max(size / 20, multiplier) if multiplier else 0.0
            noise = spread * cipher_stream(self.secret("count", round)).standard_normal()
            count = np.sum((factors[factors > 0] == 1) - 0.5)
            state["bound"] = adapted(bound, 0.5 + (count + noise) / size, self.quantile)
            multiplier = multiplier and (multiplier**-2 - (2 * spread) ** -2) ** -0.5
        return self._normals(multiplier * bound / size, length, round, books) if multiplier else None

    def _normals(self, deviation: float, length: int, round: int, books: Books | None) -> Noise:
        key = self.secret("noise", round)
        return lambda start, stop: cipher_stream(key, start).normal(0, deviation, stop - start)

    def withhold[T](self, raw: T, instead: T) -> T:
        return instead

    def secret(self, purpose: str, round: int) -> int:
        if self.guarantees:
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
        if self.guarantees:
            raise StrategyError("A preview of a private round would be a release that the ledger does not count.")

    def check_accountant(self) -> None:
        accounting.load_library()

    def caution(self, size: int, clients: float) -> str | None:
        multiplier = self.typical_multiplier()
        ratio = multiplier * math.sqrt(size) / clients
        if ratio <= 1:
            return None
        return (
            f"With {clients:g} clients a round, {size:,} parameters and a noise multiplier of {multiplier:.3g}, "
            f"each round's noise has length {ratio * self.clip:.3g}, {ratio:.3g} times the longest possible signal "
            f"({self.clip:g}), and may swamp it. They would be equal at {math.ceil(ratio * clients):,} clients a round."
        )

    def check_budget(self, spent: Spent, drawn: bool) -> None:
        self.charged(spent, drawn, ())

    def charged(self, spent: Spent, drawn: bool, clients: Collection[str]) -> Spent:
        after = spent.plus(self.multiplier, self.sampling_rate if drawn else 1.0)
        planned = after.ledger.keys() == {(self.multiplier, self.sampling_rate)}
        if not planned or sum(after.ledger.values()) > (self.rounds or 0):
            hint = " Sampling counts only for the first draw of server.select since the last release."
            self._check_within_budget(after, hint if self.draws_in_secret and not drawn else "")
        return after

    def _check_within_budget(self, after: Spent, hint: str = "") -> None:
        if self.budget is not None and (epsilon := self.would_be_epsilon(after)) > self.budget:
            raise BudgetError(
                f"Another round would bring ε to {epsilon:.4g} at δ = {self.delta:g}, "
                f"over the budget of {self.budget:g}.{hint}"
            )

    def voided(self, spent: Spent) -> Spent:
        return spent.voided()

    def is_voided_by(self, change: str, changed: Callable[[], bool], keeps_privacy: bool | None) -> bool:
        if keeps_privacy is None and self.guarantees and changed():
            raise StrategyError(
                f"{change}, and ε may not cover that. Pass keeps_privacy=True if the change uses only released "
                "models, or treats each client's update on its own before it is clipped. Otherwise pass "
                "keeps_privacy=False, which makes ε infinite."
            )
        return keeps_privacy is not None and keeps_privacy is not True

    def would_be_epsilon(self, spent: Spent, delta: float | None = None) -> float:
        return accounting.epsilon(spent.ledger, self.delta if delta is None else delta)

    def describe(self, epsilon: float) -> str:
        return described(epsilon, self.delta, self.guarantees)


def described(epsilon: float, delta: float, guaranteed: bool) -> str:
    cost = f"ε = {epsilon:.4g} at δ = {delta:g}"
    return cost if guaranteed else f"repeatable noise, which guarantees nothing; secret noise would cost {cost}"
