"""What a run's folder says, read without its strategy's code."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedmeld.checkpoints.account import Account
from fedmeld.checkpoints.folder import HISTORY, read_newest, reporting, rounds_in
from fedmeld.checkpoints.history import read_history
from fedmeld.checkpoints.snapshot import guarantees, spent_from_json, verified_metadata
from fedmeld.privacy import accounting
from fedmeld.privacy.mechanism import described
from fedmeld.round.evidence import Evidence


def overview(folder: Path) -> dict[str, Any]:
    """The newest whole round's metadata, the privacy spent and the history, as JSON."""
    with reporting(f"read the run in {folder}"):
        metadata, rounds = read_newest(folder, verified_metadata), rounds_in(folder)
        history, guaranteed = read_history(folder / HISTORY, metadata["round"]), guarantees(metadata)
        ledger, series = Account.of(folder, metadata["run"], spent_from_json(metadata), guaranteed).spent()
    privacy: dict[str, Any] | None = None
    if (delta := metadata["delta"]) and ledger:
        epsilon = accounting.epsilon(ledger, delta)
        finite = epsilon if math.isfinite(epsilon) else None
        privacy = {"epsilon": finite} if guaranteed else {"epsilon": None, "would_be_site_epsilon": finite}
        releases = sum(ledger.values()) + (series.releases - 1 if series else 0)
        privacy |= {"delta": delta, "releases": releases, "summary": described(epsilon, delta, guaranteed)}
    shown = {name: metadata[name] for name in ("format", "round", "time", "parameters", "strategy")}
    suspects = {name: asdict(suspect) for name, suspect in Evidence(history).suspects.items()}
    return shown | {"checkpoints": rounds, "privacy": privacy, "suspects": suspects, "history": history}
