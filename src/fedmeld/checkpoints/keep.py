"""Which checkpoints to keep."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedmeld.errors import InvalidValueError, warn


@dataclass(frozen=True)
class Keep:
    """Keep the `last` rounds, and the one with the `lowest` or `highest` value of a metric.

    The metric is one of a round's `evaluation`, one that clients report with their updates, or
    "score" for the server's own validation.
    """

    last: int = 2
    lowest: str | None = None
    highest: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.last, int) or isinstance(self.last, bool) or self.last < 1:
            raise InvalidValueError(f"keep must be a Keep, or a number of rounds from 1 up, not {self.last!r}.")
        if not all(isinstance(name, str | None) for name in (self.lowest, self.highest)):
            raise InvalidValueError("Keep's lowest or highest is the name of a metric, such as 'loss'.")
        if self.lowest and self.highest:
            raise InvalidValueError("Keep takes lowest or highest, not both.")

    @property
    def metric(self) -> str | None:
        return self.lowest or self.highest

    def merit(self, record: Mapping[str, Any]) -> float | None:
        """How good a round of the history was. Higher is better."""
        value = (record.get("metrics", {}) | record.get("evaluation", {})).get(self.metric)
        if self.metric == "score":
            value = record.get("score", value)
        if not isinstance(value, int | float):
            return None
        return -value if self.lowest else value

    def surplus(self, merits: Mapping[int, float | None]) -> list[int]:
        """The rounds to delete, out of those on disk."""
        older = sorted(merits)[: -self.last]
        if not self.metric:
            return older
        rated = {round: merit for round, merit in merits.items() if merit is not None}
        if not rated:
            if any(older):  # round 0 has no metrics, and the newest may yet be evaluated
                warn(f"No round has reported {self.metric!r}, so the best is unknown and all checkpoints are kept.")
            return []
        best = max(rated, key=rated.__getitem__)
        return [round for round in older if round != best]
