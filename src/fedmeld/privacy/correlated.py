"""Noise that is correlated over rounds (DP-FTRL), and the limits on participation that its guarantee needs."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from fedmeld.errors import BudgetError, RoundError, StrategyError
from fedmeld.privacy import accounting
from fedmeld.privacy.blt import best_blt
from fedmeld.privacy.mechanism import Books, Gaussian, Noise
from fedmeld.privacy.spent import Series, Spent


def _hashed(name: str) -> str:
    return hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).hexdigest()


@dataclass(frozen=True, kw_only=True)
class Correlated(Gaussian):
    """The whole run is one Gaussian release, of Cx, with the multiplier z. It is charged with the first round.

    The buffers would take the noise off the model, so they never leave memory. Starting them again at zero
    sets a block of C to zero. No entry of C is negative, so that cannot raise the sensitivity.
    """

    rounds: int
    separation: int
    participations: int

    @property
    def needs_names(self) -> bool:
        return self.participations < self.rounds

    @property
    def multiplier(self) -> float:
        return accounting.noise_multiplier(self.budget, self.delta, 1) if self.budget else super().multiplier

    @property
    def limits(self) -> tuple[int, int, int]:
        return self.rounds, self.separation, self.participations

    def gain(self) -> float:
        """How many times larger the running sums' error would be with independent noise, at the same ε and limits."""
        blt = best_blt(*self.limits)
        independent: float = (self.participations * (self.rounds + 1) / 2) ** 0.5
        return independent / (blt.sensitivity(*self.limits) * blt.error(self.rounds))

    def typical_multiplier(self) -> float:
        return float(self.multiplier * self.participations**0.5 / self.gain())

    def barred(self, spent: Spent, names: Collection[str]) -> dict[str, str]:
        if not (spent.series and self.needs_names):
            return {}
        reasons, (*_, releases, turns) = {}, spent.series
        for name in names:
            last, count = turns.get(_hashed(name), (-self.separation, 0))
            if count >= self.participations:
                reasons[name] = f"it has taken part {count} times, which is max_participations"
            elif releases - last < self.separation:
                reasons[name] = f"it took part {releases - last} releases ago, and min_separation is {self.separation}"
        return reasons

    def check_budget(self, spent: Spent, drawn: bool) -> None:
        if spent.series and spent.series.releases >= self.rounds:
            raise BudgetError(f"The correlated noise was planned for {self.rounds} rounds, and all are released.")
        self._check_within_budget(spent if spent.series else spent.plus(self.multiplier, 1.0))

    def charged(self, spent: Spent, drawn: bool, clients: Collection[str]) -> Spent:
        self.check_budget(spent, drawn)
        if self.barred(spent, clients):
            raise RoundError("Another server of this run has meanwhile released a round with some of these clients.")
        # The run keeps its matrix and multiplier, since another machine's searches may end a little elsewhere.
        blt, multiplier, releases, before = spent.series or Series(best_blt(*self.limits), self.multiplier, 0, {})
        if self.participations * self.separation >= self.rounds:  # b alone then keeps a client within k
            before = {key: turn for key, turn in before.items() if releases - turn[0] < self.separation}
        keys = map(_hashed, clients if self.needs_names else ())
        turns = {**before, **{key: (releases, before.get(key, (0, 0))[1] + 1) for key in keys}}
        paid = spent if spent.series else spent.plus(multiplier, 1.0)
        return paid._replace(series=Series(blt, multiplier, releases + 1, turns))

    def _normals(self, deviation: float, length: int, round: int, books: Books | None) -> Noise:
        if books is None or (series := books.spent.series) is None:
            raise StrategyError("Correlated noise needs a Server whose rule is private_mean itself.")
        blt, number = series.blt, series.releases - 1
        following, buffers = books.secrets.pop("buffers", (None, None))
        if following != number:  # resumed, or another server took a turn, which would shorten the separation here
            buffers = np.zeros((len(blt.theta), length))
            for earlier in range(0 if self.guarantees else number):  # repeatable noise is simply made again
                blt.advance(buffers, self.secret("noise", earlier))
        row = blt.advance(buffers, self.secret("noise", number))
        books.secrets["buffers"] = number + 1, buffers
        row *= deviation * series.noise_multiplier / self.multiplier * blt.sensitivity(*self.limits)
        return lambda start, stop: row[start:stop]
