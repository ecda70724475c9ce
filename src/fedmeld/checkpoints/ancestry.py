"""A new run that starts from a model which an earlier run in its folder made, and so has spent what that one did."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from fedmeld.checkpoints.account import Account
from fedmeld.checkpoints.folder import reporting, round_folder, rounds_in
from fedmeld.checkpoints.schema import Metadata
from fedmeld.checkpoints.snapshot import METADATA, MODEL, Snapshot, guarantees, spent_from_json, unsealed
from fedmeld.errors import DamagedCheckpointError, ModelError
from fedmeld.files.models import SAFETENSORS
from fedmeld.models.tensors import FLOAT64, Tensor, read_range
from fedmeld.privacy.spent import Spent, most_spent

_VALUES_COMPARED = 1024


def inherited(folder: Path, new: Snapshot) -> Spent:
    """What the runs in the folder have spent, of those that made the new run's first model."""
    spent = Spent({})
    with reporting(f"read the run in {folder}"):
        for run in (folder, *folder.glob("previous-*")):
            rounds = [
                round_folder(place, round) for place in (run, *run.glob("replaced-*")) for round in rounds_in(place)
            ]
            for saved in sorted(rounds, key=lambda path: path.name):
                with suppress(DamagedCheckpointError, ModelError):
                    metadata = unsealed(saved / METADATA, Metadata)
                    model = SAFETENSORS.read(saved / MODEL)
                    if not _is_first_model([model[name] for name in metadata["tensors"] if name in model], new):
                        continue
                    if metadata["round"] or metadata["ledger"]:
                        total = Account.of(
                            run, metadata["run"], spent_from_json(metadata), guarantees(metadata)
                        ).spent()
                        spent = most_spent(spent, Spent(total.ledger) if guarantees(metadata) else Spent({}).voided())
                    break
    return spent


def _is_first_model(saved: list[Tensor], new: Snapshot) -> bool:
    """To the rounding of a 16-bit float. Names and order may differ, as they do between Flower's interfaces."""

    def glimpses(tensors: list[Tensor]) -> list[np.ndarray]:
        return [read_range(one, 0, min(int(np.prod(one.shape)), _VALUES_COMPARED)).astype(FLOAT64) for one in tensors]

    given = glimpses([new.tensors[index] for index in new.layout.trained.indices])
    own = glimpses(saved)
    return all(any(a.shape == b.shape and np.allclose(a, b, 2**-8, 1e-7) for b in own) for a in given)
