"""The other robust rules and the filters beside Flower, ByzFL and ByzPy."""

import numpy as np

import fedmeld as fm
from benchmarks import contest, inputs
from benchmarks.harness import Table, best_time, duration

IN_BENCH = True

TARGETS = {"geometric median": 15, "Bulyan": 10, "MeaMed": 10, "NNM, trimmed mean": 10} | dict.fromkeys(
    ["centred clipping", "MDA", "SMEA", "CAF", "MoNNA", "CGE", "clip", "ARC", "bucketing"], 4
)
"""Times as fast as the fastest peer, up to 100 clients. At 1,000 it is 2."""


def exact_mda():
    """With no outliers the search is hardest, so this is the worst of many honest cohorts."""
    results = Table("Exact MDA at n = 50, f = 12: the slowest of 20 Gaussian cohorts", "d", "fedmeld")
    for size in 2, 100, 100_000:
        cohorts = (np.random.default_rng(seed).standard_normal((50, size), np.float32) for seed in range(20))
        seconds = max(best_time(lambda x=x: fm.aggregate(x, "mda(f=12)"), most=1)[0] for x in cohorts)
        results.row(f"{size:,}", duration(seconds), target="< 1 s", passed=seconds < 1)


def main():
    results = contest.table("Matrices of float32")
    for shape in contest.SHAPES:
        x = inputs.matrix(*shape)
        for name, target in TARGETS.items():
            contest.compete(results, name, x, target if len(x) <= 100 else 2)
    exact_mda()
