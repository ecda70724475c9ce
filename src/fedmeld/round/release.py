"""What may be told of a round. Logs, histories, commands and Flower see an outcome only through `release`."""

from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import numpy as np

from fedmeld.kernels.threads import single_blas_thread
from fedmeld.round.metrics import averaged
from fedmeld.round.outcome import Outcome
from fedmeld.round.setting import Setting
from fedmeld.round.signs import Sampled, Signs
from fedmeld.strategy import Strategy

type Record = dict[str, Any]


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
    silent: list[str] | None = None
    """Those who were invited and sent no update. None if nobody was invited by name."""
    signs: dict[str, Signs] = field(default_factory=dict, repr=False)
    """The figures on each update from which `Server.suspects` follows."""

    def record(self, strategy: Strategy) -> Record:
        """The part that may be logged and saved. Under privacy it tells nothing of who took part."""
        time = strategy.privacy.coarsened(datetime.now(UTC).isoformat(timespec="seconds"))
        record: Record = {"round": self.round, "time": time, "metrics": self.metrics}
        record |= {} if self.score is None else {"score": self.score}
        clients = {"accepted": self.accepted, "rejected": self.rejected, "f": self.f, "influence": self.influence}
        clients |= {"signs": {name: list(signs) for name, signs in self.signs.items()}}
        clients |= {} if self.silent is None else {"silent": self.silent}
        return record | strategy.privacy.withhold(clients | {"norms": self.norms, "seconds": self.timings["merge"]}, {})


def release(setting: Setting, outcome: Outcome, sampled: Sampled | None = None, absent: Collection[str] = ()) -> Report:
    """The report for whoever runs the round, who knows the clients. Its `record` is the part for anyone else."""
    privacy, accepted = setting.strategy.privacy, list(outcome.weights)
    with np.errstate(all="ignore"), single_blas_thread():
        # The true shares would tell whose delta was clipped, and by how much.
        shares = privacy.withhold(outcome.shares, dict.fromkeys(accepted, 1.0).copy)()
        signs = sampled.signs(setting.convicted, (setting.seed, setting.number)) if sampled else {}
    unheard = set(setting.invited or ()).difference(accepted, outcome.rejected).union(absent)
    total = sum(map(abs, shares.values())) or 1.0
    return Report(
        round=setting.number + 1,
        accepted=accepted,
        rejected=dict(sorted(outcome.rejected.items())),
        influence={name: abs(shares.get(name, 0.0)) / total for name in accepted},
        norms=privacy.withhold(outcome.norms, {}),
        f=outcome.f,
        metrics=averaged(outcome.metrics, outcome.weights) if privacy.releases_metrics else {},
        silent=None if setting.invited is None else sorted(unheard.difference(signs)),
        signs=signs,
    )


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
