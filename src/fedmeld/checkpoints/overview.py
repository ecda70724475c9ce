"""What a run's folder says, read without its strategy's code."""

import math
from pathlib import Path
from typing import Any

from fedmeld import accounting
from fedmeld.checkpoints.folder import HISTORY, head_of, most_spent, read_newest, rounds_in
from fedmeld.checkpoints.history import read_history
from fedmeld.checkpoints.snapshot import ledger_from_json, verified_metadata


def overview(folder: Path) -> dict[str, Any]:
    """The newest whole round's metadata, the privacy spent and the history, as JSON."""
    metadata = read_newest(folder, verified_metadata)
    privacy = None
    if ledger := most_spent(ledger_from_json(metadata["ledger"]), head_of(folder).ledger):
        epsilon = accounting.epsilon(ledger, metadata["delta"])
        privacy = {"epsilon": epsilon if math.isfinite(epsilon) else None, "delta": metadata["delta"]}
        privacy["releases"] = sum(ledger.values())
    return {name: metadata[name] for name in ("format", "round", "time", "parameters", "strategy")} | {
        "checkpoints": rounds_in(folder),
        "privacy": privacy,
        "history": read_history(folder / HISTORY, metadata["round"]),
    }
