"""Bytes in to bytes out through Flower's two interfaces, on ResNet-50 × 30, beside Flower's own classes.

`python -m benchmarks.flower NAME ...`, with tests/ on PYTHONPATH, times only those strategies.
"""

import logging
import sys
from functools import partial
from itertools import islice

import numpy as np
from flower.federation import Classic, Messages, blob

from benchmarks.harness import OverCapError, OverMemoryError, Table, best_time, duration, in_child, stopped_after
from benchmarks.inputs import perturbed, resnet50

IN_BENCH = True

CLIENTS, BAD = 30, 6
TARGETS = {"FedAvg": 4, "FedMedian": 20, "FedTrimmedAvg": 20, "Krum": 5, "Bulyan": 20}
PATIENCE = 20
"""Seconds after which Flower is stopped. Its ratio is then a lower bound."""

capped = partial(in_child, seconds=300, memory=7e9)


def strategy_of(face, module, name):
    arguments = {face.malicious: BAD} if name in ("Krum", "Bulyan") else {}
    if (face, name) == (Classic, "Bulyan"):
        arguments["to_keep"] = 0
    return getattr(module, name)(**arguments)


def seconds(face, strategy, models, once=False):
    """The replies are made anew for each run, around the same bytes, since some of Flower's strategies empty them."""
    given = models if face is Messages else [list(model.values()) for model in models]
    fresh = partial(face.replies, given, range(100, 100 + CLIENTS))

    def call(replies):
        model, _ = stopped_after(PATIENCE, getattr(strategy, face.aggregate), 1, *replies)
        assert model is not None

    return best_time(call, fresh, cap=0 if once else 2, most=3)[0]


def ours(face, name, models):
    """A round of a run that is under way: there is a global model, and the kernels are loaded."""
    strategy = strategy_of(face, face.ours, name)
    seconds(face, strategy, models, once=True)
    return seconds(face, strategy, models)


def flowers(face, name, models):
    return seconds(face, strategy_of(face, face.flowers, name), models)


def flowers_or_bound(face, name, models):
    """Flower's seconds, and "> " if they are a lower bound: past the cap on memory, it gets half of each model."""
    try:
        return capped(partial(flowers, face, name, models)), ""
    except OverMemoryError:
        ends = np.cumsum([len(content) for content in models[0].values()])
        halves = [dict(islice(model.items(), int(ends.searchsorted(ends[-1] / 2)))) for model in models]
        return flowers_or_bound(face, name, halves)[0], "> "
    except OverCapError:
        return PATIENCE, "> "


def in_torch_order(model):
    """The file sorts its names, and without names BatchNorm is known only by the order of a `state_dict`."""
    parts = ["weight", "bias", "running_mean", "running_var", "num_batches_tracked"]
    return dict(
        sorted(model.items(), key=lambda item: (item[0].rpartition(".")[0], parts.index(item[0].split(".")[-1])))
    )


def main(names=TARGETS):
    logging.getLogger("flwr").setLevel(logging.ERROR)
    versions = perturbed(in_torch_order(resnet50()), CLIENTS)
    models = [{name: blob(np.asarray(tensor)) for name, tensor in version.items()} for version in versions]
    table = Table(f"ResNet-50 × {CLIENTS}, bytes to bytes", "strategy", "method", "fedmeld", "Flower", "ratio")
    for name in names:
        for face in (Classic, Messages):
            own, (theirs, bound) = capped(partial(ours, face, name, models)), flowers_or_bound(face, name, models)
            cells = duration(own), bound + duration(theirs), f"{bound}{theirs / own:.1f}×"
            table.row(
                name, f"`{face.aggregate}`", *cells, target=f"≥ {TARGETS[name]}×", passed=theirs >= own * TARGETS[name]
            )


if __name__ == "__main__":
    main(sys.argv[1:] or TARGETS)
