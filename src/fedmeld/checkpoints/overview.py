"""What a run's folder says, read without its strategy's code."""

import math
from pathlib import Path
from typing import Any

from fedmeld.checkpoints.folder import HISTORY, head_of, most_spent, read_newest, reporting, rounds_in
from fedmeld.checkpoints.history import read_history
from fedmeld.checkpoints.snapshot import ledger_from_json, verified_metadata
from fedmeld.privacy import accounting


def overview(folder: Path) -> dict[str, Any]:
    """The newest whole round's metadata, the privacy spent and the history, as JSON."""
    with reporting(f"read the run in {folder}"):
        metadata, head, rounds = read_newest(folder, verified_metadata), head_of(folder), rounds_in(folder)
        history = read_history(folder / HISTORY, metadata["round"])
    privacy = None
    if metadata["delta"] and (ledger := most_spent(ledger_from_json(metadata["ledger"]), head.ledger)):
        epsilon = accounting.epsilon(ledger, metadata["delta"])
        privacy = {"epsilon": epsilon if math.isfinite(epsilon) else None, "delta": metadata["delta"]}
        privacy["releases"] = sum(ledger.values())
    shown = {name: metadata[name] for name in ("format", "round", "time", "parameters", "strategy")}
    return shown | {"checkpoints": rounds, "privacy": privacy, "history": history}
