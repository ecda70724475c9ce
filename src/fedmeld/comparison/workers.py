"""Spreading cells over this machine's processors, or over a Ray cluster."""

import os
import pickle
import sys
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from typing import Any

import cloudpickle

from fedmeld.comparison.cells import Cell
from fedmeld.comparison.measuring import Result, failed, measure
from fedmeld.data.source import Source
from fedmeld.errors import FedmeldError, InvalidValueError
from fedmeld.simulation.identity import is_installed

Finished = Generator[tuple[Cell, Result]]

_ONE_THREAD = dict.fromkeys(("FEDMELD_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_DIED = "its process died, perhaps for lack of memory"

_source: list[Source] = []
"""A local worker's copy of the data."""


def _packed(cell: Cell) -> bytes:
    """The user's own code travels by value, so that neither a notebook nor a far node must import it."""
    parts = [*cell.setup.strategy.steps, *dict(cell.setup).values()]
    homes = {sys.modules.get(getattr(part, "__module__", None) or "") for part in parts}
    own = [module for module in homes if module and not is_installed(module)]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps((cell.strategy, cell.setup)))
    except (pickle.PicklingError, TypeError) as error:
        raise InvalidValueError(f"Your code cannot be sent to another process ({error}). Use jobs=1.") from error
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def _unpack_and_measure(packed: bytes, source: Source | None = None) -> Result:
    os.environ.update(_ONE_THREAD)
    try:
        label, setup = pickle.loads(packed)  # from our own parent process, never from a file
    except Exception as error:
        return failed(error)
    return measure(label, setup, source or _source[0])


def _hold(source: Source) -> None:
    _source.append(source)


def in_process(cells: Sequence[Cell], source: Source) -> Finished:
    return ((cell, measure(cell.strategy, cell.setup, source)) for cell in cells)


def in_processes(cells: Sequence[Cell], source: Source, jobs: int) -> Finished:
    import loky

    waiting = list(reversed(cells))
    while waiting:
        pool = loky.ProcessPoolExecutor(min(jobs, len(waiting)), initializer=_hold, initargs=(source,), env=_ONE_THREAD)
        running: dict[Future[Result], Cell] = {}
        try:
            while waiting or running:
                while waiting and len(running) < jobs:
                    future = pool.submit(_unpack_and_measure, _packed(waiting[-1]))
                    running[future] = waiting.pop()
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    result = future.result()
                    yield running.pop(future), result
        except BrokenExecutor:
            pass
        finally:
            pool.shutdown(kill_workers=True)
        # One death takes the whole pool with it, so each cell that was running is tried on its own.
        for cell in running.values():
            yield from [(cell, failed(_DIED))] if jobs == 1 else in_processes([cell], source, 1)


def on_ray(cells: Sequence[Cell], source: Source, address: str) -> Finished:
    try:
        import ray
    except ImportError as error:
        raise FedmeldError("A cluster needs Ray: pip install ray") from error
    connects = not ray.is_initialized()
    if connects:
        try:
            ray.init(address, logging_level="ERROR", log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise FedmeldError(f"Cannot reach a Ray cluster at {address!r}: {error}") from error
    task, shared = ray.remote(num_cpus=1, max_retries=3)(_unpack_and_measure), ray.put(source)
    running: dict[Any, Cell] = {task.remote(_packed(cell), shared): cell for cell in cells}
    try:
        while running:
            (done,), _ = ray.wait(list(running))
            try:
                result = ray.get(done)
            except ray.exceptions.RayError as error:
                result = failed(error)
            yield running.pop(done), result
    finally:
        for unfinished in running:
            ray.cancel(unfinished)
        if connects:
            ray.shutdown()
