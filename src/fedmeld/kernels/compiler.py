"""How kernels are compiled and cached."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
from filelock import FileLock
from numba.extending import intrinsic

# numba's cache watches only a kernel's own file, but kernels inline code from their neighbours.
_SOURCE_STAMP = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def kernel[Function: Callable[..., Any]](function: Function, signature: Any = None) -> Function:
    """Compile without the GIL or reference counts, and cache the result on disk.

    With a signature it is compiled at once, and only once. Without, it is compiled at the first call of each kind.
    """
    function.__qualname__ += f"_{_SOURCE_STAMP:08x}"
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy", _nrt=False)(function)
    with suppress(RuntimeError):  # neither the package nor the home folder is writable
        dispatcher.enable_caching()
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
