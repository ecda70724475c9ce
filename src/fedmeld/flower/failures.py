"""Rounds that accept nothing. Flower's loops go on through them, so it is we who must stop."""

from fedmeld.errors import RoundError

MOST_EMPTY_ROUNDS = 3


class Failures:
    def __init__(self, trained: bool = False) -> None:
        self.trained, self._in_a_row = trained, 0
        self.cause: str | None = None
        """Why the last round accepted nothing."""

    @property
    def untrained(self) -> bool:
        """Whether rounds were tried and all failed. Their model is no result, to save or to evaluate."""
        return bool(self.cause) and not self.trained

    def count(self, cause: str) -> None:
        self.cause, self._in_a_row = cause, self._in_a_row + 1
        if self._in_a_row >= MOST_EMPTY_ROUNDS:
            raise RoundError(f"{self._in_a_row} rounds in a row accepted nothing, so the run stops. {cause}")
