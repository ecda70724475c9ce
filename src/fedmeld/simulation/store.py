"""What a simulation keeps beside its server's checkpoints, so that it resumes with the same bits."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedmeld.checkpoints.snapshot import FORMAT, sealed, unsealed
from fedmeld.errors import CheckpointError, ModelError
from fedmeld.files.atomic import replacing
from fedmeld.files.models import read_model, write_model
from fedmeld.steps.base import State

SIMULATION = "simulation.json"
_HOLDERS = "holders"


def write_description(folder: Path, description: dict[str, Any]) -> None:
    with replacing(folder / SIMULATION) as temporary:
        temporary.write_bytes(sealed({"format": FORMAT} | description))


def read_description(folder: Path) -> Any:
    if not (folder / SIMULATION).exists():
        raise CheckpointError(f"The run in {folder} is not a simulation's.")
    return unsealed(folder / SIMULATION)


class StateLog:
    """Each round's file has the states that changed in it, and says which file holds each of the others."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder / "clients"
        self.round, self.holders = 0, dict[int, int]()

    def write(self, round: int, changed: Mapping[int, State]) -> None:
        """Written before the server's round, which makes it count."""
        holders = self.holders | dict.fromkeys(changed, round)
        arrays = {f"{client}/{key}": array for client, state in changed.items() for key, array in state.items()}
        try:
            self.folder.mkdir(exist_ok=True)
            write_model(self._path(round), arrays | {_HOLDERS: np.array(list(holders.items()), np.int64)})
        except (ModelError, OSError) as error:
            raise CheckpointError(f"Cannot write {self._path(round)}: {error}.") from error

    def commit(self, round: int, changed: Mapping[int, State]) -> None:
        """Files go once neither this round nor the one before needs them."""
        needed = set(map(self._path, {self.round, round, *self.holders.values()}))
        self.round = round
        self.holders |= dict.fromkeys(changed, round)
        for path in self.folder.glob("round-*.safetensors"):
            if path not in needed:
                path.unlink()

    def read(self, round: int) -> dict[int, State]:
        self.round, self.holders = round, dict(self._arrays(round)[_HOLDERS].tolist()) if round else {}
        states: dict[int, State] = {}
        for holder in set(self.holders.values()):
            for name, array in self._arrays(holder).items():
                client, _, key = name.partition("/")
                if key and self.holders[int(client)] == holder:
                    states.setdefault(int(client), {})[key] = np.array(array)
        return states

    def _arrays(self, round: int) -> Any:
        try:
            return read_model(self._path(round))
        except ModelError as error:
            raise CheckpointError(f"The clients' state in {self._path(round)} is lost: {error}.") from error

    def _path(self, round: int) -> Path:
        return self.folder / f"round-{round:06d}.safetensors"
