"""Running a grid's missing cells, and storing each as it finishes."""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedmeld import __version__
from fedmeld.checkpoints.snapshot import FORMAT, now, sealed, unsealed
from fedmeld.comparison.budgets import private_strategies
from fedmeld.comparison.cells import CLEAN, Cell, cells_of
from fedmeld.comparison.grid import Grid
from fedmeld.comparison.measuring import Result
from fedmeld.comparison.workers import in_process, in_processes, on_ray
from fedmeld.data.reading import read_source
from fedmeld.data.source import Source
from fedmeld.errors import CheckpointError, DataError
from fedmeld.files.atomic import replacing
from fedmeld.kernels.threads import thread_count
from fedmeld.simulation.command import command_for
from fedmeld.simulation.models.choice import resolved
from fedmeld.simulation.simulation import Simulation


def run_grid(
    grid: Grid,
    folder: Path | None,
    jobs: int | None,
    ray: str | None,
    advance: Callable[[int, int], None],
    imports: Sequence[str] = (),
) -> dict[str, Any]:
    """The content of results.json."""
    source = read_source(grid)
    cells = cells_of(grid.model_copy(update={"model": resolved(grid.model)}), source)
    facts = _facts(cells, source)
    distinct = {cell.key: cell for cell in cells}
    results = {key: result for key in distinct if folder and (result := _stored(folder, key))}
    missing, jobs = [cell for key, cell in distinct.items() if key not in results], jobs or thread_count()
    if folder:
        (folder / "cells").mkdir(parents=True, exist_ok=True)
    if ray and missing:
        finished = on_ray(missing, source, ray)
    else:
        finished = in_processes(missing, source, jobs) if jobs > 1 else in_process(missing, source)
    with closing(finished):
        for done, (cell, result) in enumerate(finished, 1):
            results[cell.key] = result
            if folder and result["status"] != "failed":  # a failure may pass, so it is tried again
                with replacing(_path(folder, cell.key)) as temporary:
                    temporary.write_bytes(sealed({"format": FORMAT, "result": json.dumps(result)}))
            advance(done, len(missing))
    return facts | {
        "format": FORMAT,
        "fedmeld": __version__,
        "time": now(),
        "command": command_for(grid, imports),
        "rounds": grid.rounds,
        "target": grid.target,
        "callables": {cell.strategy: _callables(cell) for cell in cells if _callables(cell)},
        "budgets": {text: form[:2] for text, form in private_strategies(grid).items()},
        "reused": len(distinct) - len(missing),
        "cells": [cell.place() | {"steps": str(cell.setup.strategy)} | results[cell.key] for cell in cells],
    }


def _callables(cell: Cell) -> list[str]:
    return sorted({step.needs_callable for step in cell.setup.strategy.steps if step.needs_callable})


def _path(folder: Path, key: str) -> Path:
    return folder / "cells" / f"{key}.json"


def _stored(folder: Path, key: str) -> Result | None:
    with suppress(CheckpointError):
        result: Result = json.loads(unsealed(_path(folder, key))["result"])
        return result
    return None


def _facts(cells: Sequence[Cell], source: Source) -> dict[str, Any]:
    """What holds for every cell. Settings that no cell could run with fail here, at once."""
    firsts = {cell.partition: cell.setup for cell in reversed(cells) if cell.attack == CLEAN}
    simulations = {name: Simulation(setup.model_copy(update={"data": source})) for name, setup in firsts.items()}
    simulation = simulations[cells[0].partition]
    data, evaluator = simulation.data, simulation.evaluator
    if not len(data.validation.rows):
        raise DataError("There are too few rows to hold some out for choosing a strategy.")
    with np.errstate(all="ignore"):
        constant = {"test": evaluator.constant(data.test.rows), "validation": evaluator.constant(data.validation.rows)}
    return {
        "metric": evaluator.name,
        "sign": evaluator.sign,
        "classes": list(data.classes),
        "clients": len(data.names),
        "rows": {"train": len(data.train.rows), "validation": len(data.validation.rows), "test": len(data.test.rows)},
        "constant": {rows: None if math.isnan(value) else value for rows, value in constant.items()},
        "label_mix": {name: each.data.label_mix() for name, each in simulations.items()},
    }
