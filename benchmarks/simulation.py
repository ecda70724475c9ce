"""Seconds a round on Fashion-MNIST, 100 clients, batch 10, one epoch: beside Flower's simulation and pfl."""

import json
import statistics
import sys
import time
from functools import partial
from itertools import pairwise

from isolation import run_isolated

import fedmeld as fm
from benchmarks.harness import Table, duration, megabytes, peak_memory

IN_BENCH = True

CLIENTS, BATCH, LR, CORES = 100, 10, 0.05, 2
ROUNDS = {"mlp": 4, "cnn": 3}


def network(kind):
    from torch import nn

    from fedmeld.simulation.models.module import small_cnn

    if kind == "cnn":
        return small_cnn((1, 28, 28), 10)
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))


def ours(kind, model):
    """Each round's time runs from one `Server.step` to the next, as each peer's does."""
    from unittest.mock import patch

    times, step = [], fm.Server.step

    def timed_step(server, updates):
        step(server, updates)
        times.append(time.perf_counter())

    settings = {"clients": CLIENTS, "batch_size": BATCH, "lr": LR, "rounds": ROUNDS[kind], "eval_every": ROUNDS[kind]}
    with patch.object(fm.Server, "step", timed_step):
        run = fm.simulate("fashion-mnist", model=model, **settings)
    return {"times": times, "accuracy": run.accuracy}


def peer(name, kind, processes=0):
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    command = [sys.executable, *(launcher if processes else []), "-m", "benchmarks.simulation_peers", name, kind]
    printed = run_isolated(command, GLOO_SOCKET_IFNAME="lo", **{"OMP_NUM_THREADS": "1"} if processes else {})
    return json.loads(next(line for line in printed.splitlines() if line.startswith('{"times"')))


def seconds(result):
    return statistics.median(later - earlier for earlier, later in pairwise(result["times"]))


def cell(result):
    return f"{duration(seconds(result))} ({result['accuracy']:.0%})"


def main():
    peers = {"Flower": ("flower", 0), "pfl, one process": ("pfl", 0), "pfl, two processes": ("pfl", CORES)}
    table = Table("A simulated round (and the accuracy reached)", "model", "fedmeld", *peers, "ratio")
    contestants = {
        "mlp": [("784-64-10, built in", "mlp", 10), ("784-64-10, torch", partial(network, "mlp"), 5)],
        "cnn": [("CNN", "cnn", 1)],
    }
    for kind, models in contestants.items():
        theirs = [peer(name, kind, processes) for name, processes in peers.values()]
        for label, model, target in models:
            result = ours(kind, model)
            ratio = min(map(seconds, theirs)) / seconds(result)
            table.row(
                label, *map(cell, (result, *theirs)), f"{ratio:.1f}×", target=f"≥ {target}×", passed=ratio >= target
            )
    many_clients()


def many_clients():
    import numpy as np

    table = Table("100 clients a round, 20 rounds, 51,000 parameters", "strategy", "clients", "a round", "extra memory")
    features = np.random.default_rng(0).standard_normal((260_000, 8), np.float32)
    for strategy in ("mean", "scaffold"):
        for clients in (10_000, 100_000):
            settings = {"clients": clients, "sample": 100, "strategy": strategy, "model": "mlp([220, 220])"}
            began = time.perf_counter()
            peak = peak_memory(
                partial(fm.simulate, (features, features[:, 0] > 0), rounds=20, eval_every=20, **settings)
            )
            table.row(strategy, f"{clients:,}", duration((time.perf_counter() - began) / 20), megabytes(peak))
