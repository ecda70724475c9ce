"""The record of each round, as lines of JSON."""

import json
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

from fedmeld.checkpoints.schema import RoundRecord
from fedmeld.errors import InvalidValueError, warn
from fedmeld.round.release import Record as Record


def encoded(record: Record) -> bytes:
    return json.dumps(record, allow_nan=False).encode() + b"\n"


def noted(record: Record, notes: Mapping[str, Any]) -> Record:
    """The record with a user's notes, as it will read back: tensors become numbers, and NaN or infinity None."""
    if not notes:
        return record
    if "round" in notes:
        raise InvalidValueError("A note cannot be called 'round': the record has its own.")
    try:
        result: Record = record | json.loads(json.dumps(notes, default=_plain), parse_constant=lambda _: None)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidValueError(f"Notes must be numbers, text, lists or dicts: {error}.") from None
    if flaw := RoundRecord.flaw(result):
        raise InvalidValueError(f"A note does not fit the history. {flaw}.")
    return result


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if not hasattr(value, "tolist"):
        raise TypeError(f"one is of type {type(value).__name__}")
    return value.tolist()


class History:
    """Past a few rounds it lives in a temporary file, so that a long run does not grow in memory."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._file = SpooledTemporaryFile(32 * 1024)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._last = b"null"
        for record in records:
            self.append(record)

    def append(self, record: Record) -> None:
        self._last = encoded(record)
        self._file.seek(0, 2)
        self._file.write(self._last)

    def last(self) -> Record | None:
        record: Record | None = json.loads(self._last)
        return record

    def lines(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(self._file)

    def records(self) -> list[Record]:
        return _merged(map(json.loads, self.lines()))


def _merged(lines: Iterable[Record]) -> list[Record]:
    """A later line for a round replaces an earlier one."""
    by_round = {record["round"]: record for record in lines}
    return [by_round[round] for round in sorted(by_round)]


def read_history(path: Path, last_round: int) -> list[Record]:
    """The records up to a round. A crash may have left later ones, or half a line."""

    def parsed() -> Iterator[Record]:
        with path.open("rb") as file:
            for line in file:
                with suppress(ValueError, RecursionError):
                    record = json.loads(line)
                    encoded(record)
                    if not RoundRecord.flaw(record) and record["round"] <= last_round:
                        yield record

    records = _merged(parsed()) if path.exists() else []
    if len(records) < last_round:
        warn(f"{path} is damaged: it lacks {last_round - len(records)} of {last_round} rounds. The models are whole.")
    return records
