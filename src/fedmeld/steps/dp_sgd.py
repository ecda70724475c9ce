"""Differential privacy for each record at a site, from the server too."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from fedmeld.errors import BudgetError, StrategyError
from fedmeld.privacy import accounting
from fedmeld.privacy.accounting import Ledger
from fedmeld.specs.base import Count
from fedmeld.steps.base import Sampler, Step
from fedmeld.steps.clients import ClientAlgorithm


class DPSGD(ClientAlgorithm):
    """Each local step follows (Σ clip(gᵢ, C) + N(0, z²C²I)) / B, over rows drawn with chance B/rows each.

    Hides any one row of a site's data, from the server too, so any rule may follow. Give
    `noise_multiplier` z (1 if nothing is given), or `epsilon` with the planned local `steps` in all or
    `rounds`. A site stops before it would exceed `epsilon`. Its number of rows is taken as public, and
    it reports no loss. Abadi et al., 2016.
    """

    # Beyond these bounds, float32 could round the noise away.
    clip: Annotated[float, Field(ge=1e-12, le=1e12)]
    noise_multiplier: Annotated[float, Field(ge=0)] | None = None
    epsilon: Annotated[float, Field(gt=0, le=1000)] | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    steps: Count | None = None
    rounds: Count | None = None

    name = "dp_sgd"
    needs_gradient = True

    @model_validator(mode="after")
    def _one_plan(self) -> Self:
        if self.steps and self.rounds:
            raise ValueError("give steps or rounds, not both")
        if (self.steps or self.rounds) and not self.finds_noise:
            raise ValueError("steps and rounds serve to find the noise, so they need epsilon and no noise_multiplier")
        return self

    @property
    def finds_noise(self) -> bool:
        return self.epsilon is not None and self.noise_multiplier is None

    def objection(self, other: Step) -> str | None:
        if isinstance(other, Sampler) and other.reads_metrics:
            return "it selects by a loss, which a private site does not report"
        if isinstance(other, ClientAlgorithm) and (
            other.needs_gradient
            or type(other).gradient is not ClientAlgorithm.gradient
            or type(other).personalise is not ClientAlgorithm.personalise
        ):
            return "it takes further gradients of the records. For a model of each site's own, use personal"
        return None

    def multiplier(self, rate: float, round_steps: int) -> float:
        """z: as given, or the least with which the plan keeps to the budget."""
        if self.epsilon is None or self.noise_multiplier is not None:
            return 1.0 if self.noise_multiplier is None else self.noise_multiplier
        if not (planned := self._planned(round_steps)):
            raise StrategyError("To find the noise for an epsilon, dp_sgd needs the planned steps= or rounds=.")
        return accounting.noise_multiplier(self.epsilon, self.delta, planned, rate)

    def check_budget(self, after: Ledger, rate: float, round_steps: int) -> None:
        """Raise if a round that left the ledger so would overspend."""
        if self.epsilon is None:
            return
        as_planned = after.keys() == {(self.multiplier(rate, round_steps), rate)}
        if as_planned and sum(after.values()) <= self._planned(round_steps):
            return
        if (spent := accounting.epsilon(after, self.delta)) > self.epsilon:
            raise BudgetError(
                f"Another round would bring a site's ε to {spent:.4g} at δ = {self.delta:g}, "
                f"over the budget of {self.epsilon:g}."
            )

    def _planned(self, round_steps: int) -> int:
        return self.steps or (self.rounds or 0) * round_steps
