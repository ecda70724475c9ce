"""Adding rounds to a run's folder, so that a crash at any moment loses none that had finished."""

import os
import secrets
import shutil
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

from filelock import BaseFileLock, FileLock, Timeout

from fedmeld.checkpoints import snapshot as files
from fedmeld.checkpoints.account import Account
from fedmeld.checkpoints.folder import (
    HISTORY,
    LEDGERS,
    RUN,
    Head,
    head_of,
    move_aside,
    reporting,
    round_folder,
    rounds_in,
)
from fedmeld.checkpoints.history import History, Record, encoded
from fedmeld.checkpoints.schema import RunFile
from fedmeld.checkpoints.snapshot import FORMAT, Snapshot, sealed, unsealed
from fedmeld.errors import CheckpointError, DamagedCheckpointError
from fedmeld.files.atomic import PARTIAL, partial_beside, replacing, sync

_REPLACED = "replaced-*"

# Servers in one process share the lock: the newest to write takes over, as a notebook needs.
_LOCKS: WeakValueDictionary[tuple[int, int, int], BaseFileLock] = WeakValueDictionary()


def _locked(folder: Path) -> BaseFileLock:
    path = folder / ".lock"

    def identity() -> tuple[int, int, int]:
        return os.getpid(), path.stat().st_dev, path.stat().st_ino

    if path.exists() and (held := _LOCKS.get(identity())):
        return held
    lock = FileLock(path, thread_local=False)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise CheckpointError(f"Another process is writing to {folder}. A run has one writer at a time.") from None
    _LOCKS[identity()] = lock
    return lock


class Writer:
    """Locks the folder from its first write until it is dropped."""

    def __init__(self, folder: Path, account: Account, expected: Head | None = None, afresh: bool = False) -> None:
        """`expected` is the folder as it was when the server was loaded. `afresh` moves another run aside."""
        self.folder, self._expected, self._afresh = folder.absolute(), expected, afresh
        self._lock: BaseFileLock | None = None
        self._token = secrets.token_hex(8)
        self._account = account
        self._tidy = False
        self._merits: dict[int, float | None] = {}

    def write(self, snapshot: Snapshot, history: History, record: Record | None = None) -> None:
        """Add the snapshot's round. `history` comes before `record`, the round's own line if it is new."""
        self.hold(snapshot)
        with self._reporting():
            partial = partial_beside(self.folder / RUN)
            try:
                partial.mkdir()
                files.write(snapshot, partial)
                tidy, self._tidy = self._tidy, False
                if not tidy or not record:
                    self._set_aside_from(snapshot.round + (not record))
                    self._start_history(snapshot, history)
                self._publish(partial, snapshot, record)
                self._tidy = True
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            self._prune(snapshot, record)

    def hold(self, snapshot: Snapshot) -> None:
        """Claim the folder for the snapshot's run, or raise if it is no longer this writer's."""
        with self._reporting():
            if self._lock is None:
                self._claim(snapshot)
            else:
                self._check_still_ours()

    def rewrite(self, snapshot: Snapshot, history: History) -> None:
        """Put this in the place of its round. The old files wait aside until the new ones are whole."""
        ours, before = self._tidy, set(self.folder.glob(_REPLACED))  # what another process wrote is kept
        self.write(snapshot, history)
        with self._reporting():
            for aside in set(self.folder.glob(_REPLACED)) - before if ours else ():
                shutil.rmtree(aside)

    def note(self, record: Record) -> None:
        """Add the record of a round that has no checkpoint. Before the first write, that will bring it."""
        if self._tidy:
            with self._reporting():
                self._check_still_ours()
                self._append(record)

    def holds(self, round: int) -> bool:
        """Whether this writer has the folder, and a whole copy of that round as its newest."""
        with suppress(CheckpointError):
            self._check_still_ours()
            return self._tidy and files.verified_metadata(round_folder(self.folder, round))["round"] == round
        return False

    def _reporting(self) -> AbstractContextManager[None]:
        return reporting(f"write a checkpoint in {self.folder}")

    def _claim(self, snapshot: Snapshot) -> None:
        if self._expected is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            sync(self.folder.parent)
        elif not self.folder.is_dir():
            raise self._deleted()
        lock, head = _locked(self.folder), head_of(self.folder)
        if self._expected not in (None, head):
            raise CheckpointError(f"Another server has written to {self.folder} since this one was loaded.")
        holds_run = head.newest is not None or (self.folder / LEDGERS[0]).exists()
        foreign = [name for name in (RUN, HISTORY) if head.run is None and (self.folder / name).exists()]
        if head.run != snapshot.run and (holds_run or foreign):
            if not self._afresh:
                raise CheckpointError(
                    f"{self.folder} already holds a run. Resume it with Server.load, or choose another folder."
                    if holds_run
                    else f"A checkpoint would overwrite {self.folder / foreign[0]}. Move it, or choose another folder."
                )
            rounds = [round_folder(self.folder, round) for round in rounds_in(self.folder)]
            others = [path for name in (_REPLACED, HISTORY, RUN, *LEDGERS) for path in self.folder.glob(name)]
            move_aside(self.folder, "previous", rounds + others)  # the user's own files stay
        for leftover in self.folder.glob(PARTIAL):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        self._account.join(self.folder)  # first, since format 1 kept the ledger in the file that is replaced next
        with replacing(self.folder / RUN) as temporary:
            temporary.write_bytes(sealed({"format": FORMAT, "run": snapshot.run, "writer": self._token}))
        self._lock = lock

    def _check_still_ours(self) -> None:
        try:
            writer = unsealed(self.folder / RUN, RunFile)["writer"]
        except DamagedCheckpointError:
            raise self._deleted() from None
        if writer != self._token:
            raise CheckpointError(f"Another server has taken over {self.folder}. A run has one writer at a time.")

    def _deleted(self) -> CheckpointError:
        return CheckpointError(
            f"{self.folder} or its {RUN} was deleted or damaged. server.save() of that folder starts it again."
        )

    def _set_aside_from(self, first: int) -> None:
        """Rounds that the run is about to redo are moved, with their history, never deleted."""
        if later := [round for round in rounds_in(self.folder) if round >= first]:
            aside = move_aside(self.folder, "replaced", ())
            with suppress(FileNotFoundError):
                shutil.copyfile(self.folder / HISTORY, aside / HISTORY)
            for round in reversed(later):
                round_folder(self.folder, round).rename(round_folder(aside, round))

    def _start_history(self, snapshot: Snapshot, history: History) -> None:
        with replacing(self.folder / HISTORY) as temporary, temporary.open("wb") as file:
            file.writelines(history.lines())
        if keep := snapshot.settings.keep:
            merits = {record["round"]: keep.merit(record) for record in history.records()}
            # A round whose record is lost may be the best, so it is never up for deletion.
            rounds = [round for round in rounds_in(self.folder) if round in merits or not round or not keep.metric]
            self._merits = {round: merits.get(round) for round in (*rounds, snapshot.round)}

    def _publish(self, partial: Path, snapshot: Snapshot, record: Record | None) -> None:
        target = round_folder(self.folder, snapshot.round)
        if record:
            self._append(record)
        elif target.exists():
            with suppress(DamagedCheckpointError):
                if files.same_content(target, partial):
                    return
            self._set_aside_from(snapshot.round)
        partial.rename(target)
        sync(self.folder)

    def annotate(self, snapshot: Snapshot, history: History, record: Record) -> None:
        """Replace the record of the snapshot's round."""
        if not self._tidy:  # loaded, and not yet written to
            self.write(snapshot, history)
        with self._reporting():
            self._check_still_ours()
            self._append(record)
            self._prune(snapshot, record)

    def _append(self, record: Record) -> None:
        with (self.folder / HISTORY).open("ab") as file:
            file.write(encoded(record))
        sync(self.folder / HISTORY)

    def _prune(self, snapshot: Snapshot, record: Record | None) -> None:
        if keep := snapshot.settings.keep:
            if record:
                self._merits[snapshot.round] = keep.merit(record)
            for round in keep.surplus(self._merits):
                del self._merits[round]
                with suppress(FileNotFoundError):  # renamed first, so that no half-deleted round is left
                    shutil.rmtree(round_folder(self.folder, round).rename(partial_beside(self.folder / RUN)))
