"""A script that prints, as JSON, where each dataset of an HDF5 file lies. It imports nothing of this package.

A damaged file can crash the HDF5 library or keep it in a loop, so it is given a process of its own.
"""

import io
import json
import sys
from contextlib import suppress
from typing import Any

_MOST_MEMORY = 2 * 1024**3


class _Window(io.FileIO):
    """A file from some offset on, as a zip file's member is."""

    start = 0

    def seek(self, offset: int, whence: int = 0) -> int:
        return super().seek(offset + (self.start if whence == 0 else 0), whence) - self.start

    def tell(self) -> int:
        return super().tell() - self.start


def index(stream: io.FileIO, most: int) -> dict[str, Any]:
    import h5py

    links: list[tuple[str, Any]] = []
    datasets, owners = {}, {}
    with h5py.File(stream, "r") as file:
        file.visititems_links(lambda name, link: links.append((name, link)) or len(links) > most or None)  # type: ignore[func-returns-value]
        if len(links) > most:
            return {"error": f"it holds more than the limit of {most:,} entries"}
        if "layer_names" in file.attrs or "model_config" in file.attrs:
            return {"error": "it is in Keras 2's format; load it, and save it as .keras or .weights.h5"}
        for name, link in links:
            if not isinstance(link, h5py.HardLink):
                return {"error": f"{name!r:.80} is a link, which is not followed"}
            if isinstance(item := file[name], h5py.Group):
                owners[name] = str(item.attrs.get("name", ""))[:100]
                continue
            is_plain = item.dtype.kind not in "fiu" or item.id.get_type() == h5py.h5t.py_create(item.dtype)
            offset = item.id.get_offset() if item.id.get_storage_size() == item.nbytes and is_plain else None
            # The library would read what another file holds, or make up values that were never written.
            in_place = offset is not None and not item.is_virtual and not item.external
            datasets[name] = offset if in_place else None, item.shape, item.dtype.str
    return {"datasets": datasets, "owners": owners}


def main(path: str, start: str, most: str) -> None:
    import h5py  # noqa: F401 (before the limit is set)

    with suppress(ImportError, ValueError, OSError):  # only Linux enforces it
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with _Window(path) as stream:
        stream.start = int(start)
        print(json.dumps(index(stream, int(most))))


if __name__ == "__main__":
    main(*sys.argv[1:])
