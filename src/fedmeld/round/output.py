"""Computing the new model from the rule's point and the untrained tensors, in memory or into a sink."""

from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from operator import attrgetter

import numpy as np

from fedmeld.cohort.cohort import normalised
from fedmeld.cohort.passes import NonFiniteError, Point, Span, spans
from fedmeld.cohort.points import Offset
from fedmeld.errors import StrategyError
from fedmeld.files.disk import Spool
from fedmeld.kernels import threads
from fedmeld.models.layout import Layout, Part
from fedmeld.models.tensors import FLOAT32, FLOAT64, Array, DType, Tensor, chunks, read_range
from fedmeld.round.checks import Entry
from fedmeld.round.setting import Setting
from fedmeld.steps.base import Context, Optimizer
from fedmeld.steps.optimizers import SGD

_CACHED_VALUES = 32 * 1024  # an optimiser's vectors and temporaries then stay in the cache
_SPANS_A_WRITE = 4
_STACKED_VALUES = 1024 * 1024

Sink = Callable[[int, int, Array], None]
"""Takes a piece of the new model: a tensor's index, the place of the piece in it, and the values.

Whatever is given a sink holds no new model, and returns no runs.
"""


def new_model(
    setting: Setting, point: Point | Array, context: Context, accepted: Sequence[Entry], weights: Callable[[], Array],
    sink: Sink | None = None,
) -> tuple[list[Tensor], Array | None]:  # fmt: skip
    """Its tensors and master copy. `context` is the last step's, and `weights` gives those of the accepted."""
    layout, optimizer = setting.layout, setting.strategy.optimizer
    sink = under_all_names(sink, layout) if sink and layout.ties else sink
    if isinstance(point, Point) and optimizer is None and setting.master is None:
        trained, master = evaluate(point, layout.trained, sink), None
    else:
        assert setting.origin is not None
        context = context if optimizer else Context()
        trained, master = advance(
            point, setting.origin, setting.master, optimizer or SGD(), context, layout.trained, sink
        )
    statistics: list[Array] = []
    counters: list[Array] = []
    if layout.buffers.indices or layout.counters.indices:
        privacy = setting.strategy.privacy
        models: list[Sequence[Tensor]] = privacy.withhold([entry.tensors for entry in accepted], [setting.base or []])
        statistics = _statistics(setting, models, privacy.withhold(weights, lambda: np.ones(1)), sink)
        counters = lower_median(layout.counters, list(map(layout.counters.pick, models)), sink)
    if not sink:
        return layout.assemble([trained, statistics, counters], setting.kept), master
    for index in layout.frozen.indices:
        start = 0
        for values in chunks(setting.kept[index]):
            sink(index, start, values.astype(layout.dtypes[index], copy=False))
            start += len(values)
    return [], master


def untrained_only(setting: Setting, tensors: Sequence[Tensor], spool: Spool) -> list[Tensor]:
    """A copy of what `new_model` reads of a client's model. The global model's tensors fill the other places."""
    layout, copies = setting.layout, list(setting.base or ())
    for index in setting.strategy.privacy.withhold(layout.buffers.indices + layout.counters.indices, []):
        copies[index] = spool.copy(tensors[index])
    return copies


def _statistics(
    setting: Setting, models: Sequence[Sequence[Tensor]], weights: Callable[[], Array], sink: Sink | None
) -> list[Array]:
    """The mean, or the median if the strategy defends. A variance never goes below zero, whatever clients send."""
    layout, part = setting.layout, setting.layout.buffers
    if not part.indices:
        return []
    rows, trim = setting.rows(part, models), (len(models) - 1) // 2
    ranks = trim, len(models) - trim, len(models) - 2 * trim
    point = setting.passes.ranked(rows, *ranks) if setting.strategy.defends else rows.sum(normalised(weights()))
    floors = [0 if layout.names[index] in layout.roles.variances else -np.inf for index in part.indices]

    def floored(start: int, stop: int) -> Array:
        floor = np.repeat(floors, np.diff(part.starts.clip(start, stop)))
        values: Array = np.maximum(point.read(start, stop), floor)
        return values

    return evaluate(Offset(None, floored, point, point.shares), part, sink)


def under_all_names(sink: Sink, layout: Layout) -> Sink:
    def pour(index: int, start: int, values: Array) -> None:
        for target in (index, *(other for other, first in layout.ties.items() if first == index)):
            sink(target, start, values)

    return pour


def _pieces(part: Part, runs: Sequence[Array], start: int, stop: int) -> list[tuple[slice, Array]]:
    """Each piece of the runs that lies in the range, with its place in the range. Without runs, scratch."""
    pieces = []
    for run, ((dtype, length), first) in enumerate(zip(part.runs, part.run_starts, strict=False)):
        low, high = max(start, first), min(stop, first + length)
        if low < high:
            piece = runs[run][low - first : high - first] if runs else np.empty(high - low, dtype)
            pieces.append((slice(low - start, high - start), piece))
    return pieces


def _pour(sink: Sink, part: Part, start: int, pieces: list[Array]) -> None:
    for piece in pieces:
        while len(piece):
            tensor = int(np.searchsorted(part.starts, start, "right")) - 1
            begin, end = part.starts[tensor : tensor + 2].tolist()
            length = min(end - start, len(piece))
            sink(part.indices[tensor], start - begin, piece[:length])
            start, piece = start + length, piece[length:]


def _round_to_bfloat16(target: Array, values: Array) -> None:
    """Through float32, which is several times as fast, and the same unless it lands on a tie."""
    singles = values.astype(FLOAT32)
    target[...] = singles
    false_ties = np.flatnonzero((singles.view(np.uint32) << 16 == 1 << 31) & (singles != values))
    target[false_ties] = values[false_ties]


def assign(target: Array, values: Array) -> None:
    """Round a vector into one of any dtype, which must hold it."""
    if target.dtype.kind in "fiu":
        target[...] = values
    else:
        _round_to_bfloat16(target, values)
    # Rounding is monotonic, and NumPy is slow to scan 16-bit floats.
    probe = target if target.itemsize > 2 else np.array([values.min(), values.max()]).astype(target.dtype)
    if not np.isfinite(probe).all():
        raise NonFiniteError


def evaluate(point: Point, part: Part, sink: Sink | None = None) -> list[Array]:
    """The point, as new runs."""
    runs = [] if sink else part.allocate()

    def fill(span: Span) -> list[tuple[slice, Array]]:
        pieces = _pieces(part, runs, *span)
        if len(pieces) == 1 and pieces[0][1].dtype in (FLOAT32, FLOAT64):
            point.write(*span, pieces[0][1])
        else:
            values = point.read(*span)
            for place, piece in pieces:
                assign(piece, values[place])
        return pieces

    def pour(batch: Span) -> None:
        assert sink is not None
        pieces = [piece for span in spans(*batch, point.span) for _, piece in fill(span)]
        _pour(sink, part, batch[0], [np.concatenate(list(run)) for _, run in groupby(pieces, attrgetter("dtype"))])

    threads.run(pour if sink else fill, spans(0, part.size, point.span * (_SPANS_A_WRITE if sink else 1)))
    return runs


def advance(
    point: Point | Array,
    base: Point,
    master: Array | None,
    optimizer: Optimizer,
    context: Context,
    part: Part,
    sink: Sink | None = None,
) -> tuple[list[Array], Array | None]:
    """The runs and the master copy after the optimiser's move. Its new state goes into the context.

    `point` may be its delta instead, in the part's precision. That vector is then used up.
    """
    old, slots = context.state, set(optimizer.slots)
    new = {slot: np.empty(part.size, part.precision) for slot in optimizer.slots if context.remembers}
    reuse = isinstance(point, np.ndarray)
    moved = point if isinstance(point, np.ndarray) else None if master is None else np.empty_like(master)
    runs = [moved] if reuse and master is None and moved is not None else [] if sink else part.allocate()
    rate = optimizer.rate(context.round)

    def move(start: int, stop: int, delta: Array, sent: Array) -> None:
        state = {slot: new[slot][start:stop] if new else np.empty_like(delta, part.precision) for slot in slots}
        for slot, vector in state.items():
            vector[:] = old[slot][start:stop] if slot in old else 0
        direction = optimizer.direction(delta.astype(part.precision) if slots else delta, state, context.round)
        if np.shape(direction) != delta.shape or state.keys() != slots:
            raise StrategyError(f"{optimizer.name} must return a vector like its delta, and keep state in its slots.")
        for slot, vector in state.items():
            assign(new[slot][start:stop] if new else vector, vector)
        values = np.multiply(direction, rate, dtype=FLOAT64)
        values += sent if master is None else master[start:stop]
        if master is not None and moved is not None:
            assign(moved[start:stop], values)
            values = moved[start:stop]
        pieces = _pieces(part, runs, start, stop)
        for place, piece in pieces:
            assign(piece, values[place])
        if sink:
            _pour(sink, part, start, [piece for _, piece in pieces])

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


def _lower_medians(tensors: Sequence[Tensor], size: int, dtype: DType) -> Iterator[tuple[int, Array]]:
    """The lower median of integer or boolean tensors, in pieces, each with its place."""
    rank = (len(tensors) - 1) // 2
    for start, stop in spans(0, size, max(_STACKED_VALUES // len(tensors), 1)):
        whole = stop - start == size and set(map(type, tensors)) == {np.ndarray}
        values = np.array(tensors if whole else [read_range(tensor, start, stop) for tensor in tensors], dtype)
        values.partition(rank, axis=0)
        yield start, values[rank].reshape(-1)


def lower_median(part: Part, models: Sequence[Sequence[Tensor]], sink: Sink | None = None) -> list[Array]:
    """The lower median of the models, each given as the part's tensors in its order."""
    if not part.indices:
        return []
    runs = [] if sink else part.allocate()
    for place, (first, end) in enumerate(pairwise(part.starts.tolist())):
        dtype = part.runs[bisect(part.run_starts, first, hi=len(part.runs)) - 1][0]
        for start, values in _lower_medians([model[place] for model in models], end - first, dtype):
            if sink:
                sink(part.indices[place], start, values)
            else:
                _pieces(part, runs, first + start, first + start + len(values))[0][1][:] = values
    return runs
