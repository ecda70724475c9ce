"""`compare`: run a grid, rank its strategies, and write the report."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from fedmeld.checkpoints.snapshot import FORMAT
from fedmeld.comparison.grid import Grid
from fedmeld.comparison.page import RESULTS, write_comparison
from fedmeld.comparison.ranking import Ranking, Standing
from fedmeld.comparison.running import run_grid
from fedmeld.comparison.verdict import table_of, verdict_of
from fedmeld.errors import CheckpointError, InvalidValueError, printable
from fedmeld.progress import progress_bar

Folder = str | os.PathLike[str]


class Comparison:
    """What `compare` found. Printing it gives the ranking and the recommendation."""

    def __init__(self, results: dict[str, Any]) -> None:
        self._ranking = Ranking(results)
        self.cells: list[dict[str, Any]] = results["cells"]
        """Every run, with its settings, status, scores and learning curve."""
        self.ranking: list[Standing] = self._ranking.standings
        """The strategies, best worst case first."""
        self.leaders: list[Standing] = self._ranking.leaders()
        """The best, and those that cannot be told apart from it."""
        self.baselines: dict[str, float] = self._ranking.baselines

    @property
    def recommendation(self) -> str | None:
        """The best strategy's text, with f filled in. None if none finished."""
        return self.leaders[0].steps if self.leaders else None

    @classmethod
    def load(cls, folder: Folder) -> Self:
        path = Path(folder, RESULTS)
        try:
            results = json.loads(path.read_bytes())
            if results["format"] not in range(1, FORMAT + 1):
                raise CheckpointError(f"{path} has format {results['format']}, and this fedmeld reads up to {FORMAT}.")
            return cls(results)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, StopIteration) as error:
            raise CheckpointError(f"{path} is missing, damaged or not a comparison's ({error!r:.80}).") from error

    def save(self, folder: Folder) -> Path:
        """Write the report, the tables and the figures. Gives the path of the page."""
        return write_comparison(self._ranking, Path(folder))

    def __str__(self) -> str:
        table, verdict = table_of(self._ranking, self.ranking, self.baselines), verdict_of(self._ranking)
        rows = [list(map(printable, row)) for row in (table.headers, *table.rows, *table.baselines)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]
        words = ["", f"{verdict.headline}.", *verdict.sentences, "", *(f"{k}: {v}" for k, v in verdict.lines.items())]
        return "\n".join([*lines, *map(printable, words)]).rstrip()

    __repr__ = __str__


def compare(
    data: Any = "digits",
    *,
    output: Folder | None = "fedmeld-results",
    jobs: int | None = None,
    ray: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Comparison:
    """Run strategies against attacks and skew on this data, and rank them by their worst case.

    Args:
        data: As for `simulate`.
        output: The folder for the report and for each finished run, so that a repeated or extended
            comparison runs only what is missing. None writes nothing.
        jobs: How many processes; by default one for each processor. With 1, all runs in this one.
        ray: The address of a Ray cluster to run on instead.
        progress: Show a bar with the time left, on a terminal or in a notebook.
        settings: The axes strategies, attacks, attackers, partitions, seeds and lr; target; and
            those of `simulate`. docs/compare.md has all.
    """
    return compare_grid(Grid(data=data, **settings), output, jobs, ray, progress)


def compare_grid(
    grid: Grid, output: Folder | None, jobs: int | None, ray: str | None, progress: bool, imports: Sequence[str] = ()
) -> Comparison:
    if jobs is not None and (not isinstance(jobs, int) or jobs < 1):
        raise InvalidValueError(f"jobs must be a whole number from 1 up, not {jobs!r:.40}.")
    with progress_bar("Runs", enabled=progress) as advance:
        comparison = Comparison(run_grid(grid, None if output is None else Path(output), jobs, ray, advance, imports))
    if output is not None:
        comparison.save(output)
    return comparison
