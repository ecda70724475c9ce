"""A run's folder: finding the newest whole round in it, and who wrote there last."""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError

from fedmeld.checkpoints.schema import Metadata, RunFile
from fedmeld.checkpoints.snapshot import METADATA, now, round_name, unsealed
from fedmeld.errors import CheckpointError, DamagedCheckpointError, warn

RUN, HISTORY = "run.json", "history.jsonl"
LEDGERS = "privacy-ledger.json", "privacy-ledger.copy.json"
_ROUND = re.compile(r"round-(\d{6,})")


@contextmanager
def reporting(task: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot {task}: {error}") from error


def round_folder(folder: Path, round: int) -> Path:
    return folder / round_name(round)


def rounds_in(folder: Path) -> list[int]:
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    return sorted(int(match[1]) for match in map(_ROUND.fullmatch, names) if match)


def move_aside(folder: Path, kind: str, paths: Iterable[Path]) -> Path:
    """Move entries of a folder into a new one inside it, named for their kind and the time."""
    aside = folder / f"{kind}-{now().replace(':', '')[:17]}-{secrets.token_hex(2)}"
    aside.mkdir()
    for path in paths:
        path.rename(aside / path.name)
    return aside


class Head(NamedTuple):
    """A folder's latest state. If it has changed, someone else has written there."""

    run: str | None
    writer: str | None
    newest: int | None


def head_of(folder: Path) -> Head:
    rounds = rounds_in(folder)
    for path in (folder / RUN, *(round_folder(folder, round) / METADATA for round in reversed(rounds))):
        with suppress(DamagedCheckpointError):
            content = unsealed(path, RunFile if path.name == RUN else Metadata)
            return Head(content["run"], content.get("writer"), max(rounds, default=None))
    return Head(None, None, max(rounds, default=None))


def read_newest[Result](folder: Path, read: Callable[[Path], Result], round: int | None = None) -> Result:
    """What `read` makes of the chosen round, or else of the newest that is whole."""
    rounds = rounds_in(folder)
    if not rounds:
        hint = f" Give the run's folder, {folder.parent}." if _ROUND.fullmatch(folder.name) else ""
        raise CheckpointError(f"{folder} holds no checkpoint.{hint}")
    if round is not None and (not isinstance(round, Integral) or round not in rounds):
        raise CheckpointError(
            f"{folder} has no round {round!r}. It has {len(rounds)}, from {rounds[0]} to {rounds[-1]}."
        )
    damage: list[str] = []
    for candidate in reversed(rounds) if round is None else [round]:
        try:
            result = read(round_folder(folder, candidate))
        except DamagedCheckpointError as error:
            damage.append(str(error))
            continue
        if damage:
            warn(f"{'; '.join(damage[:3])}. Using round {candidate}, the newest that is whole.")
        return result
    raise CheckpointError(f"No whole checkpoint: {'; '.join(damage[:3])}.")
