"""Which checkpoints to keep."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedmeld.errors import InvalidValueError, warn


class _Merit(float):
    """Values from different sources measure different things, so only those of the highest rank compete."""

    rank = 0


@dataclass(frozen=True)
class Keep:
    """Keep the `last` rounds, and the one with the `lowest` or `highest` value of a metric.

    The metric is "score" for the server's own validation, one of a round's `evaluation`, or one that
    clients report with their updates. If several of these have it, only the first counts.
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
        evaluation, by_server = record.get("evaluation", {}), record.get("evaluation_by_server")
        own = evaluation if by_server and by_server.items() <= evaluation.items() else {}  # and not Flower's clients'
        sources = record.get("metrics", {}), evaluation, own, {"score": record.get("score")}
        for rank, source in reversed(list(enumerate(sources))):
            if isinstance(value := source.get(self.metric), int | float):
                merit = _Merit(-value if self.lowest else value)
                merit.rank = rank
                return merit
        return None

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
        best = max(rated, key=lambda round: (getattr(rated[round], "rank", 0), rated[round]))
        return [round for round in older if round != best]
