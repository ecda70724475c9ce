"""Writing a file so that a crash leaves either the old one or the whole new one."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".fedmeld-*.partial"
# As network, FUSE and virtual machines' shared folders answer. A full or failing disk is still an error.
_CANNOT_SYNC = errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM


def partial_beside(path: Path) -> Path:
    """A new name for unfinished work, in the same folder."""
    return path.with_name(PARTIAL.replace("*", secrets.token_hex(8)))


def sync(path: Path) -> None:
    """Push a file's bytes, or a folder's entries, to the disk."""
    try:
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    except PermissionError:
        if path.is_dir():  # on Windows, or a drop folder that may be written and not listed
            return
        raise
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path beside `path`, which takes its place once it is written and synced."""
    temporary = partial_beside(path)
    try:
        temporary.touch(0o600 if path.exists() else 0o666, exist_ok=False)  # the old file may be private
        mode = (path if path.exists() else temporary).stat().st_mode
        yield temporary
        temporary.chmod(mode)  # safetensors swaps in a file that only its owner can read
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)
