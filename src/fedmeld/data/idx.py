"""Folders of IDX files, the format of MNIST and its relatives."""

import gzip
import math
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedmeld.data.source import Source
from fedmeld.errors import DataError, listing
from fedmeld.models.tensors import Array

MOST_VALUES = 2**31
_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def idx_files(folder: Path) -> list[Path]:
    """Where a file is there both zipped and not, only one."""
    found = sorted(path for path in folder.glob("[!.]*idx[0-9]*") if path.is_file())
    return list({path.name.removesuffix(".gz"): path for path in reversed(found)}.values())


def read_idx_folder(folder: Path) -> Source:
    train, test = (_pair(folder, words) for words in (("train",), ("t10k", "test")))
    if train is None:
        raise DataError(f"{folder} has no training files, such as train-images-idx3-ubyte.")
    source = train.with_test(test) if test else train
    features = source.features.astype(np.float32)
    if source.features.dtype == np.uint8:
        features /= 255
    return replace(source, features=features)


def _pair(folder: Path, words: tuple[str, ...]) -> Source | None:
    files = [path for path in idx_files(folder) if any(word in path.name for word in words)]
    if not files:
        return None
    arrays = [_read(path) for path in sorted(files, key=lambda path: "label" in path.name)[:2]]
    if len(files) != 2 or arrays[1].ndim != 1 or len(arrays[0]) != len(arrays[1]):
        names = listing(path.name for path in files)
        raise DataError(f"{folder} must have one file of images and one of as many labels, not {names}.")
    images, labels = arrays
    return Source(images.reshape(len(images), -1), labels.astype(np.int64), image=(1, *images.shape[1:]))


def _read(path: Path) -> Array:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or any(magic[:2]) or magic[2] not in _DTYPES or not 0 < magic[3] < 8:
                raise ValueError("it does not begin as one")
            shape, dtype = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist(), np.dtype(_DTYPES[magic[2]])
            if not 0 < math.prod(shape) <= MOST_VALUES:
                raise ValueError(f"it claims {math.prod(shape):,} values, and the limit is {MOST_VALUES:,}")
            return np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
    except (OSError, EOFError, ValueError, MemoryError, zlib.error) as error:
        raise DataError(f"{path} is truncated or is not an IDX file ({error}).") from error
