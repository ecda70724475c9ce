"""Calling the user's functions: each gets a copy of the model, and its answer is checked."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from fedmeld.checkpoints.snapshot import Snapshot
from fedmeld.errors import InvalidValueError, ModelError, StrategyError
from fedmeld.files.models import load_flat
from fedmeld.models.containers import Model
from fedmeld.models.tensors import Tensor
from fedmeld.round.checks import check_finite
from fedmeld.round.update import Update
from fedmeld.server.state import setting_after
from fedmeld.strategy import Strategy


class Callables(NamedTuple):
    validate: Callable[[Model], float] | None
    trusted_update: Callable[[Model], Model] | None

    def require(self, strategy: Strategy) -> None:
        for name, given in self._asdict().items():
            if (step := strategy.needs(name)) and not callable(given):
                raise StrategyError(f"{step.name} needs the callable {name}=, given to Server or Server.load.")
            if given is not None and not callable(given):
                raise InvalidValueError(f"{name} must be a function of the model, not {given!r:.40}.")

    def known(self, now: Snapshot, score: float | None) -> dict[str, object]:
        """The fields of the round's `Setting` that they give. `score` is the global model's, if it has been taken."""
        self.require(now.strategy)
        known: dict[str, object] = {"trusted": self.trusted(now)} if now.strategy.needs("trusted_update") else {}
        if now.strategy.needs("validate"):
            known |= {
                "validate": partial(self.score, now),
                "own_score": self.score(now, now.tensors) if score is None else score,
            }
        return known

    def score(self, now: Snapshot, tensors: Sequence[Tensor]) -> float:
        assert self.validate is not None
        score: Any = self.validate(now.model(tensors))
        try:
            return float(score)
        except (TypeError, ValueError, RuntimeError):  # torch raises the last for several numbers
            raise InvalidValueError(f"validate must return one number, not {score!r:.60}.") from None

    def finite_score(self, now: Snapshot, tensors: Sequence[Tensor]) -> float | None:
        score = self.score(now, tensors) if self.validate else math.nan
        return score if math.isfinite(score) else None

    def trusted(self, now: Snapshot) -> list[Tensor]:
        assert self.trusted_update is not None
        result = self.trusted_update(now.model())
        update = result if isinstance(result, Update) else Update(result)
        try:
            tensors = now.layout.arrange(load_flat(update.model), now.tensors, update.unchanged)
            now.layout.check_dtypes(tensors)
        except ModelError as error:
            raise ModelError(f"trusted_update must return a model: {error}.") from None
        check_finite(setting_after(now), tensors, "The trusted update")
        return tensors
