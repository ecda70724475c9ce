"""Differential privacy for clients: clipping, sum, noise and denominator as one step."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from fedmeld.cohort.cohort import Cohort
from fedmeld.cohort.passes import Point
from fedmeld.cohort.points import Offset
from fedmeld.errors import RoundError
from fedmeld.models.tensors import Array
from fedmeld.privacy.mechanism import Gaussian
from fedmeld.specs.base import Count, Positive
from fedmeld.steps.averages import Additive
from fedmeld.steps.base import Context, Filter, Sampler, Step
from fedmeld.steps.clipping import Quantile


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

    def privacy(self, sampling_rate: float) -> Gaussian:
        return Gaussian(
            self.clip, self.noise_multiplier, self.epsilon, self.rounds, self.quantile, self.freeze_buffers,
            self.insecure_noise_seed, sampling_rate, self.delta, self.release_metrics,
        )  # fmt: skip

    def objection(self, other: Step) -> str | None:
        if isinstance(other, Filter) and not other.per_client:
            return (
                f"{other} looks across clients, so one client could move the sum by more than its own clipped delta, "
                "and the noise would not hide it"
            )
        if isinstance(other, Sampler) and other.reads_metrics:
            return "selecting by clients' un-noised reports breaks privacy"
        return "the clients' counts of steps and other reports would be used without noise" if other.extras else None

    def lost_in_one_merge(self) -> str | None:
        return "its quantile" if self.quantile else None

    def terms(self, cohort: Cohort, context: Context) -> Array:
        return self.privacy(context.sampling_rate).clip_factors(cohort.norms(), context.state)

    def denominator(self, terms: Array, context: Context) -> float:
        if not context.expected:
            raise RoundError("A private round needs a size: no client was invited and none replied.")
        return context.expected

    def finish(self, point: Point, terms: Array, context: Context) -> Point:
        noise = self.privacy(context.sampling_rate).noise(terms, context.expected, context.state, context.round)
        return Offset(point, noise, point, point.shares) if noise else point
