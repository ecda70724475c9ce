"""How much memory a merge of files may take."""

import numbers
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from fedmeld.errors import InvalidValueError

MB = 10**6
HELD_BYTES = 256 * MB
"""The most that copies of a generator's models take in memory. The rest wait on disk."""

budget: ContextVar[int] = ContextVar("budget", default=1000 * MB)
"""In bytes."""

_SIZE = re.compile(r"(\d{1,18}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(size: object) -> int:
    """A number of bytes, or a text such as "500MB" or "2 GiB"."""
    value = float(size) if isinstance(size, numbers.Real) else 0.0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        number, prefix, binary = match.groups()
        value = float(number) * (1024 if binary else 1000) ** (" kmgt".index((prefix or " ").lower()))
    if not MB <= value < 2**63:
        raise InvalidValueError(f"memory must be a size of at least 1 MB, such as '500MB' or '2GiB', not {size!r:.40}.")
    return int(value)


def size_text(size: float) -> str:
    return f"{-(-size // MB):,.0f} MB"


@contextmanager
def within(memory: int | str) -> Iterator[None]:
    token = budget.set(parse_size(memory))
    try:
        yield
    finally:
        budget.reset(token)
