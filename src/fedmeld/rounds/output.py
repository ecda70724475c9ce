"""Computing a point into a new model's tensors, directly or through an optimiser."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedmeld.cohort.matrix import NonFiniteError, Point, Span, spans
from fedmeld.errors import StrategyError
from fedmeld.kernels import threads
from fedmeld.models.layout import Part
from fedmeld.models.tensors import FLOAT32, FLOAT64, Array, Tensor, read_range
from fedmeld.steps.base import Context, Optimizer

_CACHED_VALUES = 32 * 1024  # an optimiser's vectors and temporaries then stay in the cache
_STACKED_VALUES = 1024 * 1024


def _overlaps(part: Part, runs: Sequence[Array], start: int, stop: int) -> Iterator[tuple[slice, Array]]:
    """Each piece of the runs that lies in the range, with its place in the range."""
    for run, first in zip(runs, part.run_starts, strict=False):
        low, high = max(start, first), min(stop, first + len(run))
        if low < high:
            yield slice(low - start, high - start), run[low - first : high - first]


def _assign(target: Array, values: Array) -> None:
    target[...] = values
    # Rounding is monotonic, and NumPy is slow to scan 16-bit floats.
    probe = target if target.itemsize > 2 else np.array([values.min(), values.max()]).astype(target.dtype)
    if not np.isfinite(probe).all():
        raise NonFiniteError


def evaluate(point: Point, part: Part) -> list[Array]:
    """The point, as new runs."""
    runs = part.allocate()

    def fill(span: Span) -> None:
        pieces = list(_overlaps(part, runs, *span))
        if len(pieces) == 1 and pieces[0][1].dtype in (FLOAT32, FLOAT64):
            point.write(*span, pieces[0][1])
        else:
            values = point.read(*span)
            for place, piece in pieces:
                _assign(piece, values[place])

    threads.run(fill, spans(0, part.size, point.span))
    return runs


def advance(
    point: Point | Array, base: Point, master: Array | None, optimizer: Optimizer, context: Context, part: Part
) -> tuple[list[Array], Array | None]:
    """The runs and the master copy after the optimiser's move. Its new state goes into the context.

    `point` may be its delta instead, in the part's precision. That vector is then used up.
    """
    old = context.state
    new = {slot: np.empty(part.size, part.precision) for slot in optimizer.slots}
    reuse = isinstance(point, np.ndarray)
    moved = point if isinstance(point, np.ndarray) else None if master is None else np.empty_like(master)
    runs = [moved] if reuse and master is None and moved is not None else part.allocate()
    rate = optimizer.rate(context.round)

    def move(start: int, stop: int, delta: Array, sent: Array) -> None:
        state = {slot: vector[start:stop] for slot, vector in new.items()}
        for slot, vector in state.items():
            vector[:] = old[slot][start:stop] if slot in old else 0
        direction = optimizer.direction(delta.astype(part.precision) if new else delta, state, context.round)
        if np.shape(direction) != delta.shape or state.keys() != new.keys():
            raise StrategyError(f"{optimizer.name} must return a vector like its delta, and keep state in its slots.")
        for slot, vector in new.items():
            _assign(vector[start:stop], state[slot])
        values = np.multiply(direction, rate, dtype=FLOAT64)
        values += sent if master is None else master[start:stop]
        if master is not None and moved is not None:
            _assign(moved[start:stop], values)
            values = moved[start:stop]
        for place, piece in _overlaps(part, runs, start, stop):
            _assign(piece, values[place])

    def job(span: Span) -> None:
        start, stop = span
        sent = base.read(start, stop)
        if isinstance(point, np.ndarray):
            delta = point[start:stop]
        else:
            pieces = [point.read(*piece) for piece in spans(start, stop, point.span)]
            delta = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
            delta -= sent
        for low, high in spans(0, stop - start, _CACHED_VALUES if optimizer.elementwise else stop - start):
            move(start + low, start + high, delta[low:high], sent[low:high])

    length = max(point.span if isinstance(point, Point) else 0, _CACHED_VALUES)
    threads.run(job, spans(0, part.size, length if optimizer.elementwise else max(part.size, 1)))
    context.state = new
    return runs, None if master is None else moved


def lower_median(tensors: Sequence[Tensor], out: Array) -> None:
    """Fill a contiguous array with the lower median of integer or boolean tensors."""
    flat, rank = out.reshape(-1), (len(tensors) - 1) // 2
    for start, stop in spans(0, out.size, max(_STACKED_VALUES // len(tensors), 1)):
        whole = stop - start == out.size and set(map(type, tensors)) == {np.ndarray}
        values = np.array(tensors if whole else [read_range(tensor, start, stop) for tensor in tensors], out.dtype)
        values.partition(rank, axis=0)
        flat[start:stop] = values[rank].reshape(-1)
