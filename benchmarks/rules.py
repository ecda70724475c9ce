"""The mean, median, trimmed mean and Krum beside Flower, ByzFL and ByzPy."""

import numpy as np
import torch

from benchmarks import contest, inputs
from benchmarks.harness import Table, best_time, duration, megabytes

IN_BENCH = True

TARGETS = {"median": (20, 8), "trimmed mean": (12, 10), "Krum": (5, 2), "Multi-Krum": (5, 2)}
"""Times as fast as the fastest peer, up to 100 clients and at 1,000."""
ON_RESNET = {
    "mean": "mean",
    "median": "median",
    "trimmed mean": "trimmed_mean(f=6)",
    "Krum": "krum(f=6)",
    "Multi-Krum": "multi_krum(f=6)",
}


def mean_against_a_read(x):
    weights = np.arange(1, len(x) + 1, dtype=np.float32)
    seconds, result, memory = contest.measured(contest.our_call(x, "mean", None, weights=weights))
    read, product = best_time(lambda: weights @ x, cap=0.3)
    agrees, target = np.allclose(result, product / weights.sum(), atol=1e-6), 1.5 if len(x) <= 100 else 2
    cells = f"{len(x):,} × {x.shape[1]:,}", duration(seconds), megabytes(memory), duration(read)
    passed = seconds <= target * read and agrees and contest.lean(memory, *x.shape)
    return (*cells, f"{seconds / read:.2f}×", "yes" if agrees else "NO"), {"target": f"≤ {target}×", "passed": passed}


def tiny():
    x = inputs.matrix(10, 1000)
    results = Table("A tiny model, 10 × 1,000", "step", "fedmeld")
    for strategy in "mean", "median", "trimmed_mean(f=2)", "krum(f=2)", "multi_krum(f=2)":
        seconds = contest.measured(contest.our_call(x, strategy, None))[0]
        results.row(strategy, duration(seconds), target="< 200 µs", passed=seconds < 200e-6)


def on_state_dicts(model):
    dicts = [{k: torch.from_numpy(v) for k, v in each.items()} for each in inputs.perturbed(model, 30)]
    return {name: contest.measured(contest.our_call(dicts, text, None))[::2] for name, text in ON_RESNET.items()}


def resnet():
    model = inputs.resnet50()
    ours = on_state_dicts(model)
    x = inputs.matrix(30, inputs.floats_in(model))
    results = Table("30 ResNet-50 state dicts of 320 torch tensors", "step", "state dicts", "one matrix", "ratio")
    for name, (seconds, _) in ours.items():
        flat = contest.measured(contest.our_call(x, ON_RESNET[name], None))[0]
        cells = name, duration(seconds), duration(flat), f"{seconds / flat:.2f}×"
        results.row(*cells, target="≤ 1.3×", passed=seconds <= 1.3 * flat)
    results = contest.table("Those state dicts, against peers that are given them as one matrix")
    for name, targets in TARGETS.items():
        contest.compete(results, name, x, targets[0], ours[name])
    return mean_against_a_read(x)


def matrices():
    results, means = contest.table("Matrices of float32"), []
    for shape in contest.SHAPES:
        x = inputs.matrix(*shape)
        means.append(mean_against_a_read(x))
        for name, targets in TARGETS.items():
            contest.compete(results, name, x, targets[len(x) > 100])
    return means


def main():
    tiny()
    means = [*matrices(), resnet()]
    results = Table("The weighted mean against one read", "n × d", "fedmeld", "extra memory", "BLAS", "ratio", "agrees")
    for cells, verdict in means:
        results.row(*cells, **verdict)
