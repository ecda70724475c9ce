"""A new run that starts from a model which an earlier run in its folder made, and so has spent what that one did."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedmeld.checkpoints.account import Account
from fedmeld.checkpoints.folder import reporting, round_folder, rounds_in
from fedmeld.checkpoints.schema import Metadata
from fedmeld.checkpoints.snapshot import METADATA, MODEL, Snapshot, guarantees, spent_from_json, unsealed
from fedmeld.errors import DamagedCheckpointError, ModelError
from fedmeld.files.disk import Spool
from fedmeld.files.models import open_model
from fedmeld.models.tensors import FLOAT64, Array, Tensor, read_range
from fedmeld.privacy.spent import Spent, most_spent

_VALUES_COMPARED = 1024


def inherited(folder: Path, new: Snapshot) -> Spent:
    """What the runs in the folder have spent, of those that made the new run's first model."""
    spent, given = Spent({}), _glimpses(new.layout.trained.pick(new.tensors))
    with reporting(f"read the run in {folder}"):
        for run in (folder, *folder.glob("previous-*")):
            _, round, metadata = min(_matches(run, given), key=lambda match: match[:2], default=(0, 0, {}))
            if (round or metadata.get("ledger")) and guarantees(metadata):
                account = Account.of(run, metadata["run"], spent_from_json(metadata), is_shared=True)
                spent = most_spent(spent, Spent(account.spent().ledger))
            elif round:
                spent = spent.voided()
    return spent


def _matches(run: Path, given: list[Array]) -> Iterator[tuple[float, int, dict[str, Any]]]:
    """The saved rounds that equal it to the rounding of a 16-bit float, each with its distance and metadata."""
    for place in (run, *run.glob("replaced-*")):
        for round in rounds_in(place):
            with suppress(DamagedCheckpointError, ModelError):
                saved = _glimpses(open_model(round_folder(place, round) / MODEL, Spool()).flat.tensors)
                if math.isfinite(distance := _distance(given, saved)):
                    yield distance, round, unsealed(round_folder(place, round) / METADATA, Metadata)


def _distance(given: list[Array], saved: list[Array]) -> float:
    """Each tensor pairs with its nearest, since names and order differ between Flower's interfaces."""
    total = 0.0
    for one in given:
        near = (other for other in saved if other.shape == one.shape and np.allclose(one, other, 2**-8, 1e-7))
        if math.isinf(total := total + min((float(np.abs(one - other).sum()) for other in near), default=math.inf)):
            break
    return total


def _glimpses(tensors: Iterable[Tensor]) -> list[Array]:
    return [read_range(one, 0, min(math.prod(one.shape), _VALUES_COMPARED)).astype(FLOAT64) for one in tensors]
