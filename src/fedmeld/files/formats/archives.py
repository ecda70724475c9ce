"""Zip files, in which NumPy, torch and Keras keep their tensors."""

import io
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from fedmeld.errors import ModelError
from fedmeld.files.disk import File, FileTensor, Spool
from fedmeld.files.formats.limits import check_count, check_expansion, check_header
from fedmeld.models.tensors import CHUNK_BYTES

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # it ends with the lengths of the name and of the extra fields
SIGNATURE = b"PK\x03\x04"
_ENCRYPTED = 1
_ZIP64_FIELD = 20
_ALIGNMENT = 64


class _Wary(io.BufferedReader):
    def read(self, size: int | None = -1) -> bytes:
        check_header(size or 0, "its zip directory")  # zipfile takes it in one read, however long
        return super().read(size)


@contextmanager
def open_archive(file: File) -> Iterator[zipfile.ZipFile]:
    with file.opened() as raw, _Wary(io.FileIO(raw.fileno(), closefd=False)) as wary, zipfile.ZipFile(wary) as archive:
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
    signature, *lengths = _LOCAL_HEADER.unpack(file.bytes(member.header_offset, _LOCAL_HEADER.size))
    if signature != SIGNATURE or member.compress_size != member.file_size or member.flag_bits & _ENCRYPTED:
        raise ValueError("a member is not as its directory says")
    offset: int = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
    if offset + member.file_size > file.size:
        raise ValueError("a member is longer than the file")
    return offset


def content_of(archive: zipfile.ZipFile, member: zipfile.ZipInfo, file: File, spool: Spool) -> FileTensor:
    """A member's bytes: in place, or expanded into the spool."""
    if (place := place_of(member, file)) is not None:
        return FileTensor(file, place, (member.file_size,), np.dtype(np.uint8))
    with archive.open(member) as stream:
        return spool.store_bytes(iter(lambda: stream.read(CHUNK_BYTES), b""))


def new_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """A member to write, whose content starts on a cache line, so that readers can map it."""
    member = zipfile.ZipInfo(name)
    padding = -(archive.start_dir + _LOCAL_HEADER.size + len(name.encode()) + 4 + _ZIP64_FIELD) % _ALIGNMENT
    member.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
    return archive.open(member, "w", force_zip64=True)
