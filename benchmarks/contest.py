"""One strategy against every peer that has it, on every input type that the peer takes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import peers
import torch
from byzpy import pre_aggregators
from byzpy.aggregators import coordinate_wise, geometric_wise, norm_wise
from flwr.server.strategy import aggregate as flower

import fedmeld as fm
from benchmarks.harness import (
    MB,
    OverCapError,
    OverMemoryError,
    Table,
    best_time,
    duration,
    in_child,
    megabytes,
    peak_memory,
    stopped_after,
)

byzfl = peers.byzfl()

SHAPES = (10, 4_000_000), (100, 1_000_000), (1000, 64_000)
PEER_MEMORY = 6e9


class Peer(NamedTuple):
    name: str
    run: Callable
    prepare: Callable
    """Makes the peer's input from our matrix, outside the timing."""
    agrees: bool
    """Whether its definition is ours."""


def _byzfl(run, *, agrees=True, overwrites=False):
    def own(x):
        return x.copy() if overwrites else x

    return [
        Peer("ByzFL, torch", run, lambda x: torch.from_numpy(own(x)), agrees),
        Peer("ByzFL, NumPy", run, own, agrees),
    ]


def _byzpy(rule, before=None, *, agrees=True):
    def run(rows):
        return rule(before.pre_aggregate(rows) if before else rows)

    return [Peer("ByzPy", run, lambda x: list(torch.from_numpy(x)), agrees)]


def _flower(run, *arguments, **keywords):
    return [Peer("Flower", lambda rows: run(rows, *arguments, **keywords)[0], lambda x: [([r], 1) for r in x], True)]


def _mean(rows):
    return sum(rows[1:], rows[0]) / len(rows)


def _weiszfeld_steps(x):
    """The fewest steps from zero that come within a millionth of the spread, evaluated_clients on a slice."""
    x = x[:, :4096].astype(float)
    goal, point = fm.aggregate(x, "geometric_median"), 0
    for steps in range(1, 256):
        distances = np.linalg.norm(x - point, axis=1)
        point = np.average(x, axis=0, weights=1 / distances)
        if np.linalg.norm(point - goal) < 1e-6 * np.median(distances):
            return steps
    return 256


def entries(x):
    """For each name, our strategy and its peers, the usual winner first. Filters are followed by a mean."""
    n, radius = len(x), 0.01 * x.shape[1] ** 0.5  # clips about half of the honest clients
    f, steps = n // 5, _weiszfeld_steps(x)
    bulyan_f, smea_f = min(f, (n - 3) // 4), min(f, 2 if n <= 100 else 1)
    trimmed, average = coordinate_wise.CoordinateWiseTrimmedMean(f).aggregate, byzfl.Average()
    return {
        "median": (
            "median",  # torch gives the lower of the two middle values
            _byzpy(coordinate_wise.CoordinateWiseMedian().aggregate, agrees=False)
            + _byzfl(byzfl.Median())
            + _flower(flower.aggregate_median),
        ),
        "trimmed mean": (
            f"trimmed_mean(f={f})",
            _byzfl(byzfl.TrMean(f))[::-1] + _flower(flower.aggregate_trimmed_avg, f / n) + _byzpy(trimmed),
        ),
        "Krum": (
            f"krum(f={f})",
            _byzfl(byzfl.Krum(f), agrees=False)
            + _byzpy(geometric_wise.Krum(f).aggregate, agrees=False)
            + _flower(flower.aggregate_krum, f, 0),
        ),
        "Multi-Krum": (
            f"multi_krum(f={f})",
            _byzfl(byzfl.MultiKrum(f), agrees=False)
            + _byzpy(geometric_wise.MultiKrum(f, n - f).aggregate, agrees=False)
            + _flower(flower.aggregate_krum, f, n - f),
        ),
        "geometric median": (
            "geometric_median",
            _byzfl(byzfl.GeometricMedian(nu=1e-12, T=steps))
            + _byzpy(geometric_wise.GeometricMedian(max_iter=steps, init="mean").aggregate),
        ),
        "Bulyan": (
            f"bulyan(f={bulyan_f})",
            _flower(flower.aggregate_bulyan, bulyan_f, flower.aggregate_krum, to_keep=0),
        ),
        "MeaMed": (
            f"meamed(f={f})",
            _byzfl(byzfl.Meamed(f))[::-1] + _byzpy(coordinate_wise.MeanOfMedians(f).aggregate, agrees=False),
        ),
        "NNM, trimmed mean": (
            f"nnm(f={f}), trimmed_mean(f={f})",
            _byzpy(trimmed, pre_aggregators.NearestNeighborMixing(f))
            + _byzfl(lambda x: byzfl.TrMean(f)(byzfl.NNM(f)(x))),
        ),
        "centred clipping": (
            f"centered_clipping(radius={radius})",
            _byzfl(lambda x: byzfl.CenteredClipping(tau=radius)(x))
            + _byzpy(norm_wise.CenteredClipping(c_tau=radius, M=1, init="zero").aggregate),
        ),
        "MDA": (f"mda(f={f})", _byzpy(geometric_wise.MinimumDiameterAveraging(f).aggregate) + _byzfl(byzfl.MDA(f))),
        "SMEA": (
            f"smea(f={smea_f})",
            _byzpy(geometric_wise.SMEA(smea_f).aggregate) + _byzfl(byzfl.SMEA(smea_f), agrees=False),
        ),
        "CAF": (f"caf(f={f})", _byzpy(norm_wise.CAF(f).aggregate, agrees=False) + _byzfl(byzfl.CAF(f), agrees=False)),
        "MoNNA": (f"monna(f={f}, trusted=0)", _byzfl(byzfl.MoNNA(f)) + _byzpy(geometric_wise.MoNNA(f).aggregate)),
        "CGE": (f"cge(f={f})", _byzpy(norm_wise.ComparativeGradientElimination(f).aggregate)),
        "clip": (
            f"clip(norm={radius}), mean",
            _byzfl(lambda x: average(byzfl.Clipping(radius)(x)), overwrites=True)
            + _byzpy(_mean, pre_aggregators.Clipping(radius)),
        ),
        "ARC": (
            f"arc(f={f}), mean",
            _byzfl(lambda x: average(byzfl.ARC(f)(x)), overwrites=True) + _byzpy(_mean, pre_aggregators.ARC(f)),
        ),
        "bucketing": (
            "bucketing(size=2), mean",
            _byzfl(lambda x: average(byzfl.Bucketing(2)(x)), agrees=n % 2 == 0)
            + _byzpy(_mean, pre_aggregators.Bucketing(2), agrees=n % 2 == 0),
        ),
    }


def _attempt(peer, x, ours, cap, allowed):
    try:
        seconds, result = best_time(partial(stopped_after, allowed, peer.run), lambda: peer.prepare(x), cap=cap)
    except RuntimeError as error:
        raise MemoryError if "can't allocate memory" in str(error) else error from None  # torch's way to say so
    # Rounding may flip a tie between two values in a rare coordinate.
    return seconds, np.mean(np.abs(np.asarray(result) - ours) > 1e-5) < 1e-4


def fastest(candidates, x, ours, limit):
    """The fastest peer's name and seconds, and the agreement. If all pass the cap, the seconds are a lower bound.

    A peer is stopped once it has clearly lost to another. The winner is timed again, warm.
    """

    def attempt(peer, cap, allowed):
        return in_child(partial(_attempt, peer, x, ours, cap, allowed), seconds=60, memory=PEER_MEMORY)

    finished, verdicts, out_of_time = [], [], False
    for peer in candidates:
        allowed = min([limit, *(1.2 * seconds + 0.02 for seconds, _ in finished)])
        try:
            seconds, close = attempt(peer, 0.05, allowed)
        except OverCapError as error:
            out_of_time |= not isinstance(error, OverMemoryError)
            continue
        finished.append((seconds, peer))
        verdicts += [close] if peer.agrees else []
    if not finished:
        return f"all over {duration(limit)} or {PEER_MEMORY / 1e9:g} GB", limit if out_of_time else np.inf, None
    seconds, peer = min(finished, key=lambda pair: pair[0])
    if seconds < 0.4:
        seconds = min(seconds, attempt(peer, 0.4, 30)[0])
    return peer.name, seconds, all(verdicts) if verdicts else None


def our_call(models, strategy, base, **keywords):
    """`aggregate`, given the base only where the strategy needs one."""
    if any(step.needs_base for step in fm.Strategy.parse(strategy).steps):
        keywords["base"] = base
    return partial(fm.aggregate, models, strategy, **keywords)


def measured(call):
    """Our seconds, result and extra bytes."""
    call()
    return *best_time(call, cap=0.3, most=2000), peak_memory(call)


def lean(memory, count, size):
    """Whether extra memory is within two models, an n × n matrix and 64 MB."""
    return memory <= 2 * 4 * size + 8 * count**2 + 64 * MB


def table(title):
    return Table(title, "step", "n × d", "fedmeld", "extra memory", "fastest peer", "its time", "ratio", "agrees")


def compete(results, name, x, target, ours=None):
    """Add a row. `ours` is our seconds and bytes if they were taken on another form of these models."""
    strategy, candidates = entries(x)[name]
    seconds, result, memory = measured(our_call(x, strategy, np.zeros_like(x[0])))
    seconds, memory = ours or (seconds, memory)
    peer, peer_seconds, agrees = fastest(candidates, x, result, max(2.0, 1.2 * target * seconds))
    ratio, above = peer_seconds / seconds, "> " if peer.startswith("all over") else ""
    results.row(
        name,
        f"{len(x):,} × {x.shape[1]:,}",
        duration(seconds),
        megabytes(memory),
        peer,
        "" if above else duration(peer_seconds),
        f"{above}{ratio:.1f}×",
        {True: "yes", False: "NO", None: ""}[agrees],
        target=f"≥ {target}×",
        passed=ratio >= target and agrees is not False and lean(memory, *x.shape),
    )
