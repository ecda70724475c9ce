"""Zip files, in which both NumPy and torch keep their tensors."""

import io
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from fedmeld.errors import ModelError
from fedmeld.files.disk import File
from fedmeld.files.formats.limits import check_count, check_expansion, check_header

_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and of the extra fields
_ZIP64_FIELD = 20
_ALIGNMENT = 64


class _Wary(io.BufferedReader):
    def read(self, size: int | None = -1) -> bytes:
        check_header(size or 0, "its zip directory")  # zipfile takes it in one read, however long
        return super().read(size)


@contextmanager
def open_archive(file: File) -> Iterator[zipfile.ZipFile]:
    with file.opened() as raw, _Wary(raw) as wary, zipfile.ZipFile(wary) as archive:
        members = archive.infolist()
        check_count(len(members))
        check_expansion(sum(member.file_size for member in members), file.size)
        # zipfile puts no bound on what one block of bzip2 or LZMA expands to.
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise ModelError("it is compressed by another method than deflate")
        if len({member.filename for member in members}) < len(members):
            raise ValueError("two members have one name")
        yield archive


def place_of(member: zipfile.ZipInfo, file: File) -> int | None:
    """Where a member's content begins in the file, unless it is compressed."""
    if member.compress_type != zipfile.ZIP_STORED:
        return None
    lengths = _LOCAL_HEADER.unpack(file.bytes(member.header_offset, _LOCAL_HEADER.size))
    offset: int = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
    if offset + member.file_size > file.size:
        raise ValueError("a member is longer than the file")
    return offset


def new_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """A member to write, whose content starts on a cache line, so that readers can map it."""
    member = zipfile.ZipInfo(name)
    padding = -(archive.start_dir + _LOCAL_HEADER.size + len(name.encode()) + 4 + _ZIP64_FIELD) % _ALIGNMENT
    member.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
    return archive.open(member, "w", force_zip64=True)
