"""Inputs that nothing was tuned to: no path may be slower than a peer, or grow faster than its job."""

import warnings
from functools import partial

import ml_dtypes
import numpy as np
from flwr.server.strategy import aggregate as flower

import fedmeld as fm
from benchmarks import inputs
from benchmarks.harness import OverCapError, Table, best_time, duration, in_child, stopped_after

IN_BENCH = True

UNUSUAL = {
    "3 × 100": (3, 100, np.float32, 1),
    "3 × 100M": (3, 100_000_000, np.float32, 1),
    "5,000 × 100": (5000, 100, np.float32, 1),
    "20 × 5,000 tensors of 10": (20, 50_000, np.float32, 5000),
    "20 × 1M, float16": (20, 1_000_000, np.float16, 1),
    "20 × 1M, bfloat16": (20, 1_000_000, ml_dtypes.bfloat16, 1),
    "20 × 1M, float64": (20, 1_000_000, np.float64, 1),
}
"""Clients, parameters, dtype and tensors. Flower is the one peer that takes them all."""

EVERY_STEP = [
    "mean", "median", "median(weighted=True)", "trimmed_mean", "trimmed_mean(weighted=True)", "meamed", "krum",
    "multi_krum", "bulyan", "geometric_median", "centered_clipping", "centered_clipping(steps=3)", "mda", "smea(f=2)",
    "caf", "monna(trusted=0)", "cge", "fltrust", "clip, mean", "arc, mean", "nnm, trimmed_mean", "bucketing, median",
    "cap_weights(0.1), mean", "private_mean(clip=1)", "mean, momentum", "mean, adam", "mean, yogi", "mean, adagrad",
    "arc, nnm, trimmed_mean",
]  # fmt: skip


def _seconds(call):
    call()
    return best_time(call, cap=0.3, most=10)[0]


def _ratio(peer, ours):
    limit = max(0.5, 3 * ours)
    try:
        return in_child(
            lambda: best_time(partial(stopped_after, limit, peer), cap=0.1)[0], seconds=60, memory=6e9
        ) / ours, ""
    except OverCapError:
        return limit / ours, "> "


def unusual_inputs():
    results = Table(
        "`aggregate` on unusual inputs: our time, and Flower's over ours", "input", "mean", "median", "Krum"
    )
    for name, (count, size, dtype, tensors) in UNUSUAL.items():
        models = [np.split(row.astype(dtype, copy=False), tensors) for row in inputs.clients(count, size)]
        pairs, f = [(model, 1) for model in models], count // 5
        peers = {
            "mean": partial(flower.aggregate, pairs),
            "median": partial(flower.aggregate_median, pairs),
            f"krum(f={f})": partial(flower.aggregate_krum, pairs, f, 0),
        }
        cells, ratios = [], []
        for strategy, peer in peers.items():
            ours = _seconds(partial(fm.aggregate, models, strategy))
            ratio, above = _ratio(peer, ours)
            cells.append(f"{duration(ours)}, {above}{ratio:.1f}×")
            ratios.append(ratio)
        results.row(name, *cells, target="≥ 1×", passed=min(ratios) >= 1)


def _round_seconds(x, strategy):
    server = fm.Server(0 * x[0], strategy, trusted_update=lambda _: x[0])
    return _seconds(partial(server.step, [fm.Update(row, weight) for weight, row in enumerate(x, 1)]))


def growth():
    """Both sizes are beyond the caches. The margin over ten is for page faults, which only a large result pays."""
    small, large = inputs.matrix(20, 1_000_000), inputs.matrix(20, 10_000_000)
    results = Table("`Server.step` with every step, on 20 clients", "strategy", "1M parameters", "10M", "growth")
    for strategy in EVERY_STEP:
        short, long = _round_seconds(small, strategy), _round_seconds(large, strategy)
        cells = f"`{strategy}`", duration(short), duration(long), f"{long / short:.1f}×"
        results.row(*cells, target="≤ 15×", passed=long <= 15 * short)


def main():
    warnings.simplefilter("ignore", fm.FedmeldWarning)  # that so few clients are swamped by privacy's noise
    unusual_inputs()
    growth()
