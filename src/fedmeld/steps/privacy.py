"""Differential privacy for clients: clipping, sum, noise and denominator as one step."""

import hashlib
import math
import secrets
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from fedmeld import accounting
from fedmeld.accounting import Ledger
from fedmeld.cohort.cohort import Cohort
from fedmeld.cohort.matrix import Point
from fedmeld.cohort.points import Offset
from fedmeld.errors import BudgetError, RoundError
from fedmeld.models.tensors import Array
from fedmeld.specs.base import Count, Positive
from fedmeld.steps.averages import Additive
from fedmeld.steps.base import Context, cipher_stream
from fedmeld.steps.clipping import Quantile, adapted, clip_factors


class PrivateMean(Additive):
    """(Σ clip(Δᵢ, C) + N(0, z²C²I)) / m, for a denominator m fixed before the round.

    Hides one client's whole contribution against a zero one. Give `noise_multiplier` z (1 if nothing
    is given), or a budget of `epsilon`, `delta` and `rounds`. With `quantile`, C starts at `clip` and
    privately follows that quantile of the norms. Ignores weights. Two passes. McMahan et al., 2018;
    Andrew et al., 2021.
    """

    clip: Positive
    noise_multiplier: Annotated[float, Field(ge=0)] | None = None
    epsilon: Annotated[float, Field(gt=0, le=1000)] | None = None
    delta: Quantile = 1e-5
    rounds: Count | None = None
    quantile: Quantile | None = None
    freeze_buffers: bool = False
    release_metrics: bool = False
    insecure_noise_seed: int | None = None

    needs_base = True

    @model_validator(mode="after")
    def _noise_or_budget(self) -> Self:
        if self.epsilon is not None and self.noise_multiplier is not None:
            raise ValueError("give noise_multiplier or epsilon, not both")
        if (self.epsilon is None) != (self.rounds is None):
            raise ValueError("a budget needs both epsilon and rounds")
        return self

    def multiplier(self, sampling_rate: float) -> float:
        """z: as given, or the least that keeps to the budget at the sampler's rate."""
        if self.epsilon is not None and self.rounds is not None:
            return accounting.noise_multiplier(self.epsilon, self.delta, self.rounds, sampling_rate)
        return 1.0 if self.noise_multiplier is None else self.noise_multiplier

    def charged(self, ledger: Ledger, planned_rate: float, rate: float) -> Ledger:
        """The ledger after one more release, of a round that was sampled at `rate`."""
        kind = self.multiplier(planned_rate), rate
        return {**ledger, kind: ledger.get(kind, 0) + 1}

    def check_budget(self, ledger: Ledger, planned_rate: float, rate: float) -> None:
        if self.epsilon is None or self.rounds is None:
            return
        after = self.charged(ledger, planned_rate, rate)
        as_planned = len(after) == 1 and rate == planned_rate and sum(after.values()) <= self.rounds
        if not as_planned and (spent := accounting.epsilon(after, self.delta)) > self.epsilon:
            hint = "" if rate == planned_rate else " Sampling counts only if server.select drew the round."
            raise BudgetError(
                f"Another round would bring ε to {spent:.4g} at δ = {self.delta:g}, "
                f"over the budget of {self.epsilon:g}.{hint}"
            )

    def secret(self, purpose: str, round: int) -> int:
        """A 128-bit key from the operating system, unless `insecure_noise_seed` is set."""
        if self.insecure_noise_seed is None:
            return secrets.randbits(128)
        label = f"{self.insecure_noise_seed} {purpose} {round}".encode()
        return int.from_bytes(hashlib.blake2b(label, digest_size=16).digest())

    def caution(self, size: int, clients: float, sampling_rate: float) -> str | None:
        """What to say before the first round if the noise is longer than any mean of clipped deltas."""
        multiplier = self.multiplier(sampling_rate)
        ratio = multiplier * math.sqrt(size) / clients
        if ratio <= 1:
            return None
        return (
            f"With {clients:g} clients a round, {size:,} parameters and a noise multiplier of {multiplier:.3g}, "
            f"each round's noise has length {ratio * self.clip:.3g}, {ratio:.3g} times the longest possible signal "
            f"({self.clip:g}), and may swamp it. They would be equal at {math.ceil(ratio * clients):,} clients a round."
        )

    def terms(self, cohort: Cohort, context: Context) -> Array:
        return clip_factors(cohort.norms(), self._bound(context))

    def denominator(self, terms: Array, context: Context) -> float:
        if not context.expected:
            raise RoundError("A private round needs a size: no client was invited and none replied.")
        return context.expected

    def finish(self, point: Point, terms: Array, context: Context) -> Point:
        bound, multiplier = self._bound(context), self.multiplier(context.sampling_rate)
        if self.quantile is not None:
            # The count of unclipped deltas is released too, and takes its part of the same budget.
            spread = max(context.expected / 20, multiplier) if multiplier else 0.0
            noise = spread * cipher_stream(self.secret("count", context.round)).standard_normal()
            share = 0.5 + (np.sum((terms == 1) - 0.5) + noise) / context.expected
            context.state["bound"] = adapted(bound, share, self.quantile)
            multiplier = multiplier and (multiplier**-2 - (2 * spread) ** -2) ** -0.5
        if not multiplier:
            return point
        key, deviation = self.secret("noise", context.round), multiplier * bound / context.expected
        return Offset(
            point, lambda start, stop: cipher_stream(key, start).normal(0, deviation, stop - start), point, point.shares
        )

    def _bound(self, context: Context) -> float:
        return float(context.state.get("bound", self.clip))
