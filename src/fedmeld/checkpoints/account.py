"""One privacy ledger for a run, however it is forked.

Each of the run's folders holds the whole ledger and the paths of the others. A release is charged to all of them
under their locks, so any copy that is read is the latest, and the largest counts are the true ones.
"""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from fedmeld.checkpoints.folder import LEDGERS, RUN, head_of, reporting, round_folder, rounds_in
from fedmeld.checkpoints.schema import LedgerFile, Metadata, RunFile
from fedmeld.checkpoints.snapshot import (
    FORMAT,
    LARGEST_JSON_BYTES,
    METADATA,
    sealed,
    spent_from_json,
    spent_to_json,
    unsealed,
)
from fedmeld.errors import CheckpointError, DamagedCheckpointError, warn
from fedmeld.files.atomic import replacing
from fedmeld.privacy.spent import Spent, most_spent

_RECENT_FOLDERS = 15  # older ones still lead to the first, which is always charged


class Account:
    """Copies of a server share it. Unless it `is_shared`, it is only a value, which each round's files hold."""

    def __init__(self, run: str, spent: Spent, is_shared: bool) -> None:
        self.run, self.is_shared, self._spent = run, is_shared, spent
        self.secrets: dict[str, Any] = {}
        """The mechanism's own, which are never saved."""
        self.draw: str | None = None
        """The ticket of the one draw that may lower the next release's ε."""
        self.has_drawn = False
        self._folders: list[Path] = []
        self._own: set[Path] = set()
        """The folders that a server here loaded from or saved to. Nothing is released unless they are charged."""
        self._known: tuple[bytes, dict[str, Any]] | None = None
        """The last file read or written, and its content. Nearly every read finds the same again."""
        self._process, self._turn = os.getpid(), threading.RLock()

    @classmethod
    def of(cls, folder: Path, run: str, spent: Spent, is_shared: bool) -> Self:
        """That of the run in the folder, where `spent` is what one of its rounds recorded."""
        account, folder = cls(run, spent, is_shared), folder.resolve()
        if not is_shared:
            return account
        account._own, account._folders = {folder}, [folder.parent] * folder.name.startswith("replaced-") + [folder]
        if account._read() or account._read_format_1(folder):
            return account
        warn(f"The privacy ledger in {folder} is lost, so ε is unknown, and counts as infinite. Restore {LEDGERS[0]}.")
        account._spent = account._spent.voided()
        return account

    def spent(self) -> Spent:
        with self._turn:
            self._read()
            return self._spent

    def update(self, change: Callable[[Spent], Spent]) -> Spent:
        """Change the total everywhere. It stands here even if it cannot be saved."""
        with self._turn:
            if not self._folders:
                if self.is_shared and self._process != os.getpid():
                    raise _out_of_reach()
                self._spent = change(self._spent)
                return self._spent
            self._read()
            with reporting("write the run's privacy ledger"), ExitStack() as locks:
                folders = sorted(filter(self._is_chargeable, self._folders))
                for folder in folders:
                    locks.enter_context(FileLock(folder / ".ledger.lock"))
                self._read()
                self._spent = change(self._spent)
                self._write(folders)
            return self._spent

    def join(self, folder: Path) -> None:
        """Keep the ledger in this folder too, which a writer has just claimed for the run."""
        if self.is_shared:
            with self._turn:
                self._own.add(folder := folder.resolve())
                self._note([folder])
                if self._ledger_in(folder) is None:
                    self._read_format_1(folder)
                    self._write([folder])
                self.update(lambda spent: spent)

    def _ledger_in(self, folder: Path) -> dict[str, Any] | None:
        found = []
        for name in LEDGERS:
            with suppress(DamagedCheckpointError, OSError):
                with (folder / name).open("rb") as file:
                    text = file.read(LARGEST_JSON_BYTES)
                if not self._known or text != self._known[0]:
                    self._known = text, unsealed(folder / name, LedgerFile)
                found.append(self._known[1])
        # A crash between the two files leaves them one release apart.
        ours = (content for content in found if content["run"] == self.run)
        return max(ours, key=_progress, default=None)

    def _read(self) -> bool:
        """Take in what the folders know, and whether any knows anything."""
        seen, found = set[Path](), False
        while folder := next((one for one in self._folders if one not in seen), None):
            seen.add(folder)
            if content := self._ledger_in(folder):
                self._spent, found = most_spent(self._spent, spent_from_json(content)), True
                self._note(map(Path, content["folders"]), older=True)
            else:  # a new run may have moved this one aside
                self._note(aside for aside in folder.glob("previous-*") if self._ledger_in(aside))
        return found

    def _read_format_1(self, folder: Path) -> bool:
        """It kept the ledger in run.json. Where that is lost too, the newest round's copy is the least spent."""
        with suppress(DamagedCheckpointError):
            if (content := unsealed(folder / RUN, RunFile))["format"] == 1 and content["run"] == self.run:
                self._spent = most_spent(self._spent, spent_from_json(content))
                return True
        for round in rounds_in(folder)[-1:]:
            with suppress(DamagedCheckpointError):
                metadata = unsealed(round_folder(folder, round) / METADATA, Metadata)
                self._spent = most_spent(self._spent, spent_from_json(metadata))
        return False

    def _note(self, folders: Iterable[Path], older: bool = False) -> None:
        self._folders = list(dict.fromkeys([*folders, *self._folders] if older else [*self._folders, *folders]))

    def _kept(self) -> list[Path]:
        return list(dict.fromkeys([self._folders[0], *self._folders[-_RECENT_FOLDERS:]]))

    def _is_chargeable(self, folder: Path) -> bool:
        """A path that a file gave is written to only if it holds this very run."""
        if folder not in self._own:
            return folder in self._kept() and os.access(folder, os.W_OK) and self._ledger_in(folder) is not None
        return self._ledger_in(folder) is not None or head_of(folder).run == self.run

    def _write(self, folders: Iterable[Path]) -> None:
        content = {"format": FORMAT, "run": self.run, "folders": list(map(str, self._kept()))}
        content |= spent_to_json(self._spent)
        if len(text := sealed(content)) > LARGEST_JSON_BYTES:
            raise CheckpointError("The privacy ledger cannot hold the turns of so many clients.")
        self._known = text, content
        for path in (folder / name for folder in folders for name in LEDGERS):
            with replacing(path) as temporary:
                temporary.write_bytes(text)

    def __deepcopy__(self, _: object) -> Self:
        if self.is_shared:
            return self
        twin = type(self)(self.run, self._spent, False)
        twin.draw, twin.has_drawn = self.draw, self.has_drawn
        return twin

    def __reduce__(self) -> tuple[object, ...]:
        if self.is_shared:
            raise _out_of_reach()
        return type(self), (self.run, self._spent, False)


def _progress(content: dict[str, Any]) -> int:
    return sum(int(row["rounds"]) for row in content["ledger"]) + int((content.get("series") or {}).get("releases", 0))


def _out_of_reach() -> CheckpointError:
    return CheckpointError(
        "A private server cannot be copied to another process, whose rounds the run's ε would miss. "
        "Use server.save(folder) here, and Server.load(folder) there."
    )
