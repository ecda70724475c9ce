"""What goes into a round, and what comes out."""

import math
import numbers
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fedmeld.checkpoints.history import Record
from fedmeld.checkpoints.snapshot import Snapshot, now
from fedmeld.models.containers import Model
from fedmeld.strategy import Strategy


@dataclass(frozen=True, eq=False)
class Update:
    """One client's reply."""

    model: Model
    """The client's whole model after training, not its delta."""
    weight: float = 1.0
    """Usually its number of examples."""
    client: str | None = None
    metrics: Mapping[str, Any] | None = None
    """Numbers to average by weight. Anything else is ignored."""
    steps: float | None = None
    """The local steps taken, for SCAFFOLD and FedNova. Under momentum β, Σ (1 − βᵏ)/(1 − β) over them."""
    lr: float | None = None
    """The local rate, or its mean over the steps, for SCAFFOLD."""
    lost_state: bool = False
    """Set by a `Client` that no longer has the state which the server counts on."""


@dataclass(frozen=True)
class Report:
    """What happened in a round."""

    round: int
    """The rounds finished, this one included."""
    accepted: list[str]
    rejected: dict[str, str]
    """The reason for each client that was left out."""
    influence: dict[str, float]
    """Each accepted client's share in the result. The shares sum to one."""
    norms: dict[str, float]
    """The length of each accepted client's delta as it was sent."""
    f: int
    """How many bad clients the round could withstand."""
    metrics: dict[str, float]
    """The clients' metrics, averaged by weight."""
    score: float | None = None
    """The new model's validation score, if the server has `validate`."""
    timings: dict[str, float] = field(default_factory=dict)
    """Seconds spent to "merge", to "checkpoint" and in "total"."""

    def record(self, strategy: Strategy) -> Record:
        """The part that may be logged and saved. Under privacy it tells nothing of who took part."""
        record: Record = {"round": self.round, "time": now(), "metrics": self.metrics}
        if self.score is not None:
            record["score"] = self.score
        if not strategy.privacy:
            record |= {"accepted": self.accepted, "rejected": self.rejected, "f": self.f}
            record |= {"influence": self.influence, "norms": self.norms, "seconds": self.timings["merge"]}
        return record


@dataclass(frozen=True, eq=False)
class Proposal:
    """A round that has been computed, and waits for `Server.commit`."""

    report: Report
    snapshot: Snapshot

    @property
    def model(self) -> Model:
        """A copy of the new model."""
        return self.snapshot.model()


def summary(record: Record) -> str:
    """One line for the log."""
    parts = []
    if "accepted" in record:
        rejected = record["rejected"]
        parts.append(f"{len(record['accepted'])} accepted, {len(rejected)} rejected, f={record['f']}")
        parts += [f"{name!r:.80}: {reason!r:.200}" for name, reason in list(rejected.items())[:3]]
    measured = record["metrics"] | ({"score": record["score"]} if "score" in record else {})
    parts += [f"{ascii(name)[1:-1]:.40}={value:.4g}" for name, value in list(measured.items())[:8]]
    parts.append(f"{record['seconds']:.3f} s" if "seconds" in record else "private")
    return f"round {record['round']}: {'; '.join(parts)}"


def numeric(metrics: Any) -> dict[str, float]:
    """The metrics that are finite numbers, 0-d tensors included."""
    found = {}
    for name, value in metrics.items() if isinstance(metrics, Mapping) else ():
        if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
            with suppress(TypeError, ValueError, OverflowError):
                if math.isfinite(number := float(value.item() if hasattr(value, "item") else value)):
                    found[str(name)] = number
    return found


def averaged(metrics: Mapping[str, Mapping[str, float]], weights: Mapping[str, float]) -> dict[str, float]:
    """Each metric's mean over the clients that reported it."""
    reports: dict[str, list[tuple[float, float]]] = {}
    for client, weight in weights.items():
        for name, value in metrics.get(client, {}).items() if weight else ():
            reports.setdefault(name, []).append((weight, value))
    totals = {name: math.fsum(weight for weight, _ in pairs) for name, pairs in reports.items()}
    means = {name: sum(weight / totals[name] * value for weight, value in pairs) for name, pairs in reports.items()}
    return numeric(means)
