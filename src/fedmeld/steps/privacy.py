"""Differential privacy for clients: clipping, sum, noise and denominator as one step."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedmeld.cohort.cohort import Cohort
from fedmeld.cohort.passes import Point
from fedmeld.cohort.points import Offset
from fedmeld.errors import RoundError, StrategyError, listing
from fedmeld.models.tensors import Array
from fedmeld.privacy.blt import MOST_ROUNDS
from fedmeld.privacy.correlated import Correlated
from fedmeld.privacy.mechanism import Gaussian
from fedmeld.specs.base import Count, Positive
from fedmeld.steps.averages import Additive
from fedmeld.steps.base import Context, Filter, Sampler, Step
from fedmeld.steps.clients import ClientAlgorithm
from fedmeld.steps.clipping import Quantile
from fedmeld.steps.sampling import Poisson

_THE_MECHANISM = ("combine", "terms", "denominator", "finish", "privacy", "objection", "needs_base")


class PrivateMean(Additive):
    """(Σ clip(Δᵢ, C) + N(0, z²C²I)) / m, for a denominator m fixed before the round.

    Hides one client's whole contribution against a zero one. Give `noise_multiplier` z (1 if nothing
    is given), or a budget of `epsilon`, `delta` and `rounds`. With `quantile`, C starts at `clip` and
    privately follows that quantile of the norms. Ignores weights. Two passes. McMahan et al., 2018;
    Andrew et al., 2021.

    `noise="blt"` correlates the noise over `rounds` rounds, and z is then that of the whole run. The server
    admits a client at most `max_participations` times, `min_separation` rounds apart. McMahan et al., 2024.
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
    noise: Literal["independent", "blt"] = "independent"
    min_separation: Count = 1
    max_participations: Count | None = None

    needs_base = True

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        original = [kind for kind in cls.__mro__ if kind.__module__ == __name__][-1]
        if changed := [name for name in _THE_MECHANISM if getattr(cls, name) is not getattr(original, name)]:
            raise StrategyError(
                f"{cls.__name__} replaces {listing(changed)} of PrivateMean, so its ε would not hold. "
                "Put a per-client filter before private_mean, or an optimiser after it, or subclass Rule."
            )
        super().__pydantic_init_subclass__(**kwargs)

    @model_validator(mode="after")
    def _noise_or_budget(self) -> Self:
        if self.epsilon is not None and self.noise_multiplier is not None:
            raise ValueError("give noise_multiplier or epsilon, not both")
        if self.noise == "blt":
            if not self.rounds or self.rounds > MOST_ROUNDS:
                raise ValueError(f"correlated noise is planned ahead, so give rounds, at most {MOST_ROUNDS:,}")
            if self.quantile:
                raise ValueError("correlated noise needs a fixed clip, so drop quantile")
        elif (self.epsilon is None) != (self.rounds is None):
            raise ValueError("a budget needs both epsilon and rounds")
        elif self.min_separation > 1 or self.max_participations:
            raise ValueError("min_separation and max_participations belong to noise='blt'")
        return self

    def privacy(self, sampling_rate: float) -> Gaussian:
        settings: dict[str, Any] = {
            "clip": self.clip, "noise_multiplier": self.noise_multiplier, "budget": self.epsilon, "delta": self.delta,
            "rounds": self.rounds, "quantile": self.quantile, "freeze_buffers": self.freeze_buffers,
            "insecure_noise_seed": self.insecure_noise_seed, "releases_metrics": self.release_metrics,
        }  # fmt: skip
        if self.noise == "independent":
            return Gaussian(**settings, sampling_rate=sampling_rate)
        assert self.rounds
        separation = min(self.min_separation, self.rounds)
        turns = min(-(-self.rounds // separation), self.max_participations or self.rounds)
        return Correlated(**settings, sampling_rate=sampling_rate, separation=separation, participations=turns)

    def objection(self, other: Step) -> str | None:
        if isinstance(other, Filter) and (not other.per_client or hasattr(other, "f")):
            return (
                f"{other} looks across clients, so one client could move the sum by more than its own clipped delta, "
                "and the noise would not hide it"
            )
        if isinstance(other, Sampler) and (other.reads_metrics or type(other).observe is not Sampler.observe):
            return "selecting by clients' un-noised reports breaks privacy"
        if isinstance(other, Poisson) and type(other).draw is not Poisson.draw:
            return "it replaces the draw on which poisson's lower ε rests; subclass Sampler instead"
        if isinstance(other, Poisson) and self.noise == "blt":
            return "correlated noise gains nothing from sampling, and needs rounds of one size; use uniform"
        if other.extras:
            return "the clients' counts of steps and other reports would be used without noise"
        if isinstance(other, ClientAlgorithm) and type(other).receive is not ClientAlgorithm.receive:
            return "its receive() sees all the updates without noise, and could keep, mix or pass them on"
        return None

    def lost_in_one_merge(self) -> str | None:
        return "its quantile" if self.quantile else "its correlated noise" if self.noise == "blt" else None

    def terms(self, cohort: Cohort, context: Context) -> Array:
        privacy = self.privacy(context.sampling_rate)
        factors = privacy.clip_factors(cohort.norms(), context.state)
        if context.books and (barred := privacy.barred(context.books.spent, cohort.names)):
            context.rejected.update(barred)
            factors[[name in barred for name in cohort.names]] = 0
        return factors

    def denominator(self, terms: Array, context: Context) -> float:
        if not context.expected:
            raise RoundError("A private round needs a size: no client was invited and none replied.")
        return context.expected

    def finish(self, point: Point, terms: Array, context: Context) -> Point:
        privacy = self.privacy(context.sampling_rate)
        noise = privacy.noise(terms, context.expected, point.size, context.state, context.round, context.books)
        return Offset(point, noise, point, point.shares) if noise else point
