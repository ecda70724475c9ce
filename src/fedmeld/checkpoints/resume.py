"""Reading a run's folder into what a server needs to go on."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedmeld.checkpoints import format_1
from fedmeld.checkpoints.account import Account
from fedmeld.checkpoints.folder import HISTORY, Head, head_of, read_newest, reporting
from fedmeld.checkpoints.history import History, read_history
from fedmeld.checkpoints.keep import Keep
from fedmeld.checkpoints.schema import as_key
from fedmeld.checkpoints.snapshot import MODEL, STATE, Settings, Snapshot, spent_from_json, verified_metadata
from fedmeld.errors import DamagedCheckpointError, listing, warn
from fedmeld.files.models import SAFETENSORS
from fedmeld.models.containers import CARRIED, Flat, Form
from fedmeld.models.layout import Layout
from fedmeld.models.roles import Roles
from fedmeld.models.tensors import to_torch
from fedmeld.privacy.spent import Spent
from fedmeld.steps.base import State
from fedmeld.strategy import Strategy


def restore(folder: Path, round: int | None) -> tuple[Snapshot, History, Account, Head]:
    """That round or the newest whole one, its history, the whole run's account, and the folder as it was."""
    with reporting(f"read the run in {folder}"):
        head = head_of(folder)
        now = read_newest(folder, _read, round)
        account = Account.of(folder, now.run, Spent(now.ledger, now.series), now.strategy.privacy.guarantees)
        history = History(read_history(folder / HISTORY, now.round))
        return replace(now, **account.spent()._asdict()), history, account, head


def _read(folder: Path) -> Snapshot:
    metadata = verified_metadata(folder)
    strategy, names = Strategy.parse(metadata["strategy"]), tuple(metadata["tensors"])
    model = SAFETENSORS.read(folder / MODEL)
    if odd := set(model) ^ set(names):
        raise DamagedCheckpointError(f"{folder / MODEL} and its metadata differ in {listing(sorted(odd))}")
    flat = Flat(names, [model[name] for name in names], model)
    layout = Layout.of(
        flat, _roles(metadata["roles"]) if "roles" in metadata else format_1.roles(metadata, strategy, flat)
    )
    arrays = SAFETENSORS.read(folder / STATE) if STATE in metadata["checksums"] else {}
    master = np.array(arrays.pop("master")) if "master" in arrays else None
    states: dict[str, State] = {str(place): {} for place in range(len(strategy.steps))}
    for key, array in arrays.items():
        place, _, name = key.partition(".")
        if place not in states:
            raise DamagedCheckpointError(f"{folder / STATE} holds {key!r:.60}, which belongs to no step")
        states[place][name] = np.array(array)
    vectors = states[str(len(states) - 1)].values() if strategy.optimizer else ()
    fits = all(vector.shape == (layout.merged_size,) for vector in vectors)
    if not fits or (master is not None and master.shape != (layout.trained.size,)):
        raise DamagedCheckpointError(f"{folder / STATE} does not fit the model")
    keep = metadata["settings"]["keep"]
    settings = Settings(**metadata["settings"] | {"keep": Keep(**keep) if keep else None})
    return Snapshot(
        metadata["run"], metadata["round"], strategy, settings, layout, _form(metadata["container"], {}),
        layout.copy(flat.tensors), master, list(states.values()), *spent_from_json(metadata),
    )  # fmt: skip


def _roles(saved: dict[str, list[Any]]) -> Roles:
    sets = (frozenset(saved[role]) for role in ("statistics", "variances", "frozen", "local"))
    return Roles(*sets, *(tuple(map(tuple, saved[role])) for role in ("ties", "pairs", "about")))  # type: ignore[arg-type]


def _form(saved: Any, devices: dict[str, str | None]) -> Form:
    if isinstance(saved, str):
        if saved not in devices:
            devices[saved] = _usable(saved)
        return devices[saved]
    if saved is None:
        return None
    kind, keys, children = saved
    if kind == CARRIED:
        return saved
    return [kind, keys and list(map(as_key, keys)), [_form(child, devices) for child in children]]


def _usable(device: str) -> str | None:
    """A run that was trained on a GPU is often opened on a machine with none, or without torch."""
    try:
        to_torch(np.zeros(1, np.float32), device)
    except Exception:  # torch raises a different kind for each backend
        fallback = None if device == "cpu" else _usable("cpu")
        held = "on the CPU" if fallback else "as NumPy arrays"
        warn(f"The model was saved as torch tensors on {device!r:.40}, which this machine lacks. It comes {held}.")
        return fallback
    return device
