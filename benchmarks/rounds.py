"""`Server`: whole rounds beside Flower's strategies, a long stream and a long run."""

import logging
import statistics
import tempfile
import time
import warnings
from functools import partial

import numpy as np
from flwr import common
from flwr.app import Array, ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as messaging

import fedmeld as fm
from benchmarks import inputs
from benchmarks.harness import MB, Table, best_time, duration, in_child, megabytes, peak_memory, resident

IN_BENCH = True

CLIENTS = 30
ROUNDS = {"mean, adam": False, "private_mean(clip=1, noise_multiplier=1, freeze_buffers=True)": True}
"""Each strategy, and whether it is private."""


def _floats(model):
    """Flower's clipping fails on integer tensors."""
    return {name: tensor for name, tensor in model.items() if tensor.dtype.kind == "f"}


def _message_round(model, versions, private):
    def record(version):
        return ArrayRecord({name: Array(tensor) for name, tensor in _floats(version).items()})

    replies = [
        Message(
            RecordDict({"arrays": record(version), "metrics": MetricRecord({"num-examples": 1})}),
            metadata=Metadata(1, "", node, 0, "", "", time.time(), 3600, "train"),
        )
        for node, version in enumerate(versions, 1)
    ]
    if private:
        strategy = messaging.DifferentialPrivacyServerSideFixedClipping(messaging.FedAvg(), 1, 1, CLIENTS)
    else:
        strategy = messaging.FedAdam()
    strategy.current_arrays = record(model) if private else _floats(model)
    return partial(strategy.aggregate_train, 1, replies)


def _legacy_round(model, versions, private):
    def parameters(version):
        return common.ndarrays_to_parameters(list(_floats(version).values()))

    results = [(None, common.FitRes(common.Status(common.Code.OK, ""), parameters(each), 1, {})) for each in versions]
    if private:
        strategy = legacy.DifferentialPrivacyServerSideFixedClipping(legacy.FedAvg(), 1, 1, CLIENTS)
        strategy.current_round_params = list(_floats(model).values())
    else:
        strategy = legacy.FedAdam(initial_parameters=parameters(model))
    return partial(strategy.aggregate_fit, 1, results, [])


def _flower_seconds(build, *arguments):
    seconds, (model, _) = best_time(build(*arguments), most=1)
    assert model is not None, "Flower refused the round"
    return seconds


def against_flower():
    model = inputs.resnet50()
    versions = list(inputs.perturbed(model, CLIENTS))
    updates = [fm.Update(version, client=str(place)) for place, version in enumerate(versions)]
    columns = "strategy", "fedmeld", "extra memory", "Flower, Message API", "Flower, legacy API", "ratio"
    results = Table(f"A round of {CLIENTS} ResNet-50 updates", *columns)
    for strategy, private in ROUNDS.items():
        step = partial(fm.Server(model, strategy).step, updates)
        step()
        seconds, memory = best_time(step, cap=1)[0], peak_memory(step)
        theirs = [
            in_child(partial(_flower_seconds, build, model, versions, private), seconds=120, memory=7e9)
            for build in (_message_round, _legacy_round)
        ]
        ratio = min(theirs) / seconds
        cells = f"`{strategy}`", duration(seconds), megabytes(memory), *map(duration, theirs), f"{ratio:.1f}×"
        results.row(*cells, target="≥ 4×", passed=ratio >= 4)


def long_stream(size=2_500_000):
    model, noise = inputs.matrix(2, size)

    def updates(count):
        return (fm.Update(model + noise, client=str(client)) for client in range(count))

    results = Table(f"2,000 streamed updates of {megabytes(model.nbytes)}", "strategy", "time", "extra memory")
    for strategy in "clip(norm=1), mean, adam", "private_mean(clip=1)":
        server = fm.Server(model, strategy)
        server.step(updates(2))  # the optimiser's state is the server's own
        began = time.perf_counter()
        models = peak_memory(partial(server.step, updates(2000))) / model.nbytes
        cells = f"`{strategy}`", duration(time.perf_counter() - began), f"{models:.1f} models"
        results.row(*cells, target="< 4 models", passed=models < 4)


def long_run():
    """Rounds 101 to 200 against the last hundred, by their median."""
    deltas = inputs.matrix(10, 50_000)
    results = Table("1,000 rounds of 10 × 50,000", "strategy", "early round", "late round", "memory gained")
    for strategy, saved in ("arc, nnm, trimmed_mean, adam", False), ("mean, adam", True):
        with tempfile.TemporaryDirectory() as folder:
            server = fm.Server(np.zeros_like(deltas[0]), strategy, checkpoints=folder if saved else None, keep=2)
            seconds, memory = np.ones(1000), np.ones(1000)
            for round in range(1000):
                seconds[round] = server.step(list(server.model + deltas)).timings["total"]
                memory[round] = resident()
        early, late = statistics.median(seconds[100:200]), statistics.median(seconds[900:])
        gained = statistics.median(memory[900:]) - statistics.median(memory[100:200])
        cells = f"`{strategy}`" + saved * " with checkpoints", duration(early), duration(late), f"{gained / MB:.2f} MB"
        results.row(*cells, target="≤ 1.2×, < 1 MB", passed=late <= 1.2 * early and gained < MB)


def main():
    logging.getLogger("flwr").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", fm.FedmeldWarning)  # that so few clients are swamped by privacy's noise
    long_run()
    long_stream()
    against_flower()
