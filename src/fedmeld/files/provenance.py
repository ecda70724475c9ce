"""Remembering which inputs an output came from, so that the command can tell a rerun from a mistaken glob.

The note is an extended attribute. It changes no byte of the output, and does not travel with a copy. Where the
system has no such attributes, nothing is known to be an earlier output.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from fedmeld.errors import InvalidValueError

_ATTRIBUTE = "user.fedmeld.inputs"
_DIGEST_BYTES, _MOST_INPUTS = 8, 256  # ext4 allows 4 KB


def _digest(text: str) -> bytes:
    return sha256(os.fsencode(text)).digest()[:_DIGEST_BYTES]


def _digests(paths: Iterable[Path]) -> set[bytes]:
    return {_digest(os.path.realpath(path)) for path in paths}


def _version(path: Path) -> bytes:
    status = path.stat()
    return _digest(f"{status.st_ino} {status.st_size} {status.st_mtime_ns}")


def record(output: Path, inputs: Sequence[Path]) -> None:
    if hasattr(os, "setxattr"):
        with suppress(OSError):
            os.setxattr(output, _ATTRIBUTE, _version(output) + b"".join(sorted(_digests(inputs))[:_MOST_INPUTS]))


def _sources(path: Path) -> set[bytes]:
    """Empty unless it is an earlier output that nobody has touched."""
    if hasattr(os, "getxattr"):
        with suppress(OSError):
            if (note := os.getxattr(path, _ATTRIBUTE)).startswith(_version(path)):
                return {note[at : at + _DIGEST_BYTES] for at in range(_DIGEST_BYTES, len(note), _DIGEST_BYTES)}
    return set()


def check_meant(output: Path, inputs: Sequence[Path], base: Path | None, may_be_globbed: bool) -> None:
    """Refuse to replace what may be a site's model, and to count sites again through their earlier merge."""
    given = _digests(inputs)
    for path in inputs:
        if _sources(path) & given and _digests([path]) != _digests([output]):
            raise InvalidValueError(
                f"{str(path)!r} is an earlier merge of other models given here, which would count twice. "
                "Leave it out, or add --force if you mean it."
            )
    # What stands in the way of a folder, or is an input, is refused with or without --force.
    holds_something = os.path.isfile(output) or (may_be_globbed and os.path.isdir(output) and any(output.iterdir()))  # noqa: PTH112, PTH113
    models = (path for path in (*inputs, base) if path and os.path.exists(path))  # noqa: PTH110
    if holds_something and not any(map(output.samefile, models)):
        sources = _sources(output)
        if not (sources & given if may_be_globbed else sources):
            hint = " If it is one of the models, name another output." if may_be_globbed else ""
            raise InvalidValueError(f"Output {str(output)!r} exists. Add --force to replace it.{hint}")
