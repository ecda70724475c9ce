"""How kernels are compiled and cached."""

import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
from filelock import FileLock
from numba.core.caching import IndexDataCacheFile
from numba.extending import intrinsic

# numba's cache watches only a kernel's own file, but kernels inline code from their neighbours.
_SOURCE_STAMP = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


class _CheckedFiles(IndexDataCacheFile):  # type: ignore[misc]
    """numba would run whatever its cache holds. Here a damaged entry is a miss, and so is compiled and saved again."""

    def _load_index(self) -> Any:
        try:
            return dict(super()._load_index())
        except Exception:  # a damaged pickle can raise anything
            return {}

    def save(self, key: Any, data: Any) -> None:
        content = self._dump((key, data))
        with suppress(Exception):  # as on a full disk; the kernel works all the same
            super().save(key, (zlib.crc32(content), content))

    def load(self, key: Any) -> Any:
        with suppress(Exception):
            checksum, content = super().load(key)
            if zlib.crc32(content) == checksum and (entry := pickle.loads(content))[0] == key:
                return entry[1]
        return None


def kernel[Function: Callable[..., Any]](function: Function, signature: Any = None) -> Function:
    """Compile without the GIL or reference counts, and cache the result on disk.

    With a signature it is compiled at once, and only once. Without, it is compiled at the first call of each kind.
    """
    function.__qualname__ += f"_{_SOURCE_STAMP:08x}"
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy", _nrt=False)(function)
    with suppress(RuntimeError):  # neither the package nor the home folder is writable
        dispatcher.enable_caching()
        dispatcher._cache._cache_file.__class__ = _CheckedFiles
        _lock_compilation(dispatcher)
    if signature:
        dispatcher.compile(signature)
        dispatcher.disable_compile()
    return cast(Function, dispatcher)


def _lock_compilation(dispatcher: Any) -> None:
    compile_unlocked = dispatcher.compile

    def compile_locked(signature: Any) -> Any:
        # Two processes that cache different signatures at once would pick the same file name.
        with FileLock(Path(dispatcher.stats.cache_path, "kernels.lock")):
            return compile_unlocked(signature)

    dispatcher.compile = compile_locked


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a helper into the kernels that call it."""
    return cast(Function, numba.njit(forceinline=True, error_model="numpy", _nrt=False)(function))


def instruction(define: Callable[..., Any]) -> Callable[..., Any]:
    """A numba intrinsic: `define` maps argument types to a signature and a code generator."""
    return cast(Callable[..., Any], intrinsic(define))
