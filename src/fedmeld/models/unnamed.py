"""Finding BatchNorm among tensors that have only numbers for names, as in `get_weights()` or a Keras file.

Shapes cannot tell it from a bias and a LayerNorm, so each run of equal-shaped vectors is spelled by its values:

    0  zeros             1  ones, or the same constant as the vector before
    u  all near one      c  another positive constant
    p  other positive values
    s  anything else, which can be no variance

A new BatchNorm is `1001` (scale, shift, mean, variance), a used one `ussp`, and a bias and a LayerNorm are `010`.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, groupby, islice
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from fedmeld.models.containers import Flat
from fedmeld.models.naming import plain_names, split_name
from fedmeld.models.tensors import FLOAT64, DType, Tensor, is_floating, read_range

type Shape = tuple[int, ...]

_LONGEST_RUN = 16  # no stack of layers has more vectors side by side
_WIDEST = 2**17
_VALUES_READ = 256

_POSITIVE, _UNIT, _SHIFT, _MEAN = "[1ucp]", "[1u]", "[0s]", "[0scp]"
_END = f"(?=(?:{_UNIT}{_SHIFT})*(?:-|$))"  # of a run, but for LayerNorms. A dash stands for what has been found
_BATCH_NORMS = [
    re.compile(pattern)
    for pattern in (
        f"{_POSITIVE}{_SHIFT}{_MEAN}{_POSITIVE}",
        rf"(?:\w\w{_MEAN}{_POSITIVE}|\w{_SHIFT}{_POSITIVE}|\wpu)(?<!0c){_END}",  # 0c is a shift and a new PReLU
        f"{_SHIFT}{{3}}{_POSITIVE}",
    )
]
# A BatchNorm with neither scale nor shift is like a bias and an RMSNorm.
_DOUBTFUL = re.compile(rf"(?:01|{_SHIFT}[up]|pu|(?<=\w)pp)(?:-|$)")
# jax.tree.leaves sorts by name. Linen's means and variances then come first, and NNX has shift, mean, scale, variance.
_LINEN = re.compile(f"{_SHIFT}{_POSITIVE}|p[up]{_SHIFT}{_UNIT}")
_NNX = re.compile(f"{_SHIFT}{_MEAN}{_UNIT}{_POSITIVE}")
_KERAS_LAYER = re.compile(r"(?<!optimizer)[./]vars$")


class Norm(NamedTuple):
    """A BatchNorm, by the indices of its tensors."""

    means: tuple[int, ...]
    variances: tuple[int, ...]
    others: tuple[int, ...]


class Found(NamedTuple):
    norms: Sequence[Norm] = ()
    doubtful: Sequence[int] = ()
    """Tensors that may be variances, and may be trained."""


class _Run(NamedTuple):
    indices: tuple[int, ...]
    group: str
    leads: bool
    """Whether it opens a list that goes on to a matrix."""


class _Candidates(NamedTuple):
    counted: list[Norm]
    """Those that a counter marks."""
    runs: list[_Run]
    is_sorted: bool
    """Whether biases come before their kernels."""


def batch_norms(model: Flat) -> Found:
    if not _lists(model.names):
        return Found()
    tensors = model.tensors
    shapes = tuple(map(attrgetter("shape"), tensors))
    if shapes.count(shapes[0]) == len(shapes):
        return Found()
    counted, runs, is_sorted = _candidates(model.names, shapes, tuple(map(attrgetter("dtype"), tensors)))
    pairs = [(norm.means[0], norm.variances[0]) for norm in counted]
    words = _spelled(tensors, [*pairs, *(run.indices for run in runs)])
    # A LayerNorm may stand before a counter too.
    norms = [norm for norm, word in zip(counted, words, strict=False) if word not in ("10", "us")]
    words, guessed, doubtful = words[len(counted) :], list[Norm](), list[int]()
    for (indices, group, leads), word in zip(runs, words, strict=True):
        if _KERAS_LAYER.search(group):
            if word[-1] in "1ucp" and (len(word) > 2 or word[0] in "0s" or "batch_norm" in split_name(group[:-5])[1]):
                norms.append(Norm(indices[-2:-1], indices[-1:], indices[:-2]))
            continue
        spans, places, is_nnx = _parsed(word)
        is_sorted = is_sorted or is_nnx or (leads and bool(_LINEN.match(word)))
        for start, stop in spans:
            *others, mean, variance = indices[start:stop]
            guessed.append(Norm((mean,), (variance,), tuple(others)))
        doubtful += (indices[place] for place in places)
    if not is_sorted:
        return Found(norms + guessed, doubtful)
    spelled = (zip(run.indices[1:], word[1:], strict=True) for run, word in zip(runs, words, strict=True))
    return Found(norms, [index for index, letter in chain.from_iterable(spelled) if letter in "1ucp"])


@lru_cache(maxsize=256)
def _parsed(word: str) -> tuple[list[tuple[int, int]], list[int], bool]:
    """Where a run's BatchNorms start and stop, the places of doubtful variances, and whether it looks like NNX's."""
    spans, rest = [], word
    for pattern in _BATCH_NORMS if len(word) <= _LONGEST_RUN else ():
        for match in pattern.finditer(rest):
            start, stop = match.span()
            # With no scale or no shift, the first of four is the bias of the layer before.
            has_bias = stop - start == 4 and word[start] in "0s" and (start == 0 or rest[start - 1] == "-")
            spans.append((start + has_bias, stop))
            rest = rest[:start] + "-" * (stop - start) + rest[stop:]
    return spans, [match.start() + 1 for match in _DOUBTFUL.finditer(rest)], bool(_NNX.match(word))


def _spelled(tensors: Sequence[Tensor], runs: Sequence[Sequence[int]]) -> list[str]:
    """A word for each run. All the vectors are measured at once, since there may be thousands."""
    vectors = [tensors[index] for run in runs for index in run]
    if not vectors:
        return []
    heads = [
        vector[:_VALUES_READ] if type(vector) is np.ndarray and vector.ndim == 1
        else read_range(vector, 0, min(max(vector.shape), _VALUES_READ))
        for vector in vectors
    ]  # fmt: skip
    sizes = np.fromiter(map(len, heads), int)
    values, starts = np.concatenate(heads, dtype=FLOAT64, casting="unsafe"), np.cumsum(sizes) - sizes
    with np.errstate(invalid="ignore"):
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    positive = (low >= 0) & (2 * np.add.reduceat(values > 0, starts) > sizes)  # a dead channel has no variance
    constant = (low == high) & ((sizes > 1) | (low == 0) | (low == 1))
    repeated = (low == np.roll(low, 1)) & (high == np.roll(high, 1))
    repeated[np.cumsum([0, *map(len, runs[:-1])])] = False
    cases = [constant & (low == 0), ~positive, constant & ((low == 1) | repeated), (low > 0.7) & (high < 1.3), constant]
    letters = iter(np.select(cases, list(b"0s1uc"), ord("p")).astype(np.uint8).tobytes().decode())
    return ["".join(islice(letters, len(run))) for run in runs]


@lru_cache(maxsize=16)
def _lists(names: tuple[str, ...]) -> dict[str, list[int]]:
    """Each group of tensors whose names end in numbers, in the order of those."""
    groups = defaultdict[str, list[tuple[int, int]]](list)
    for index, (group, leaf) in enumerate(map(split_name, plain_names(names))):
        if leaf.isdecimal() and len(leaf) < 10:
            groups[group].append((int(leaf), index))
    return {group: [index for _, index in sorted(members)] for group, members in groups.items() if len(members) > 1}


@lru_cache(maxsize=16)
def _candidates(names: tuple[str, ...], shapes: tuple[Shape, ...], dtypes: tuple[DType, ...]) -> _Candidates:
    floats, has_matrix = list(map(is_floating, dtypes)), any(len(shape) > 1 for shape in shapes)
    counted, runs, is_sorted = list[Norm](), list[_Run](), False
    for group, order in _lists(names).items():
        counted += (own := list(_counted(order, shapes, floats)))
        taken = {index for norm in own for part in norm for index in part}
        is_whole = any(len(shapes[index]) > 1 for index in order)
        for shape, members in groupby(order, lambda index: shapes[index] if floats[index] else ()):
            run = tuple(index for index in members if index not in taken)
            if has_matrix and len(shape) == 1 and 0 < math.prod(shape) <= _WIDEST and len(run) > 1:
                runs.append(_Run(run[: _LONGEST_RUN + 1], group, is_whole and run[0] == order[0]))
        first, bias, kernel = (shapes[order[place]] for place in (0, -2, -1))
        is_sorted = is_sorted or (len(first) == 1 and len(kernel) > 1 and bias == kernel[-1:] != kernel[-2:-1])
    return _Candidates(counted, runs, is_sorted)


def _counted(order: list[int], shapes: Sequence[Shape], floats: Sequence[bool]) -> Iterator[Norm]:
    """In torch and in Keras's Normalization, a counter follows the variance. In Haiku one is inside each average."""

    def alike(indices: Sequence[int]) -> bool:
        shape = shapes[indices[0]]
        return (
            bool(shape)
            and math.prod(shape) == max(shape) > 0
            and all(floats[k] and shapes[k] == shape for k in indices)
        )

    counters = {place for place, index in enumerate(order) if not shapes[index] and not floats[index]}
    for place in sorted(counters):
        if place not in counters:
            continue
        if place + 3 in counters and 0 < place < len(order) - 4:
            means, variances = tuple(order[place - 1 : place + 2 : 2]), tuple(order[place + 2 : place + 5 : 2])
            if len(shapes[means[0]]) > 1 and alike(means + variances):
                counters.remove(place + 3)
                yield Norm(means, variances, (order[place], order[place + 3]))
                continue
        if place > 1 and len(shapes[order[place - 1]]) == 1 and alike(order[place - 2 : place]):
            affine = order[place - 4 : place - 2] if place > 3 and alike(order[place - 4 : place]) else []
            yield Norm((order[place - 2],), (order[place - 1],), (*affine, order[place]))
