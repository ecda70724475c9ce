"""What a file may claim. Each limit is far above real use, and is checked before memory is spent."""

import json
import math
import reprlib
from collections.abc import Sequence
from typing import Any

from fedmeld.errors import ModelError
from fedmeld.models.budget import MB, size_text

MOST_HEADER_BYTES = 32 * MB
"""Of a safetensors header, a zip file's directory, a torch file's pickle or a JSON file."""
MOST_TENSORS = 200_000
MOST_EXPANSION = 100
FREE_EXPANSION_BYTES = 256 * MB
_MOST_JSON_VALUES = 2_000_000  # each takes up to a hundred bytes once parsed
_MOST_DIMENSIONS = 32
_MOST_VALUES = 2**48
_BRIEFLY = reprlib.Repr(maxlevel=1)


def check_header(size: int, what: str) -> None:
    if size > MOST_HEADER_BYTES:
        raise ModelError(f"{what} is damaged, or over the limit of {size_text(MOST_HEADER_BYTES)}")


def check_count(count: int) -> None:
    if count > MOST_TENSORS:
        raise ModelError(f"it holds more than the limit of {MOST_TENSORS:,} tensors")


def check_expansion(claimed: int, file_size: int) -> None:
    if claimed > max(FREE_EXPANSION_BYTES, MOST_EXPANSION * file_size):
        raise ModelError(
            f"it would expand to {size_text(claimed)}, and the limit is {size_text(FREE_EXPANSION_BYTES)} or "
            f"{MOST_EXPANSION} times the file's size; save it uncompressed"
        )


def checked_shape(name: str, shape: Sequence[Any]) -> tuple[int, ...]:
    whole = len(shape) <= _MOST_DIMENSIONS and all(type(n) is int and 0 <= n <= _MOST_VALUES for n in shape)
    if not whole or math.prod(filter(None, shape)) > _MOST_VALUES:
        raise ModelError(f"tensor {name!r:.80} claims the impossible shape {_BRIEFLY.repr(shape):.60}")
    return tuple(shape)


def parse_json(content: bytes, what: str) -> dict[str, Any]:
    if sum(map(content.count, (b",", b"[", b"{"))) > _MOST_JSON_VALUES:
        raise ModelError(f"{what} holds more than the limit of {_MOST_JSON_VALUES:,} values")
    try:
        parsed = json.loads(content)  # given bytes, it also takes a byte order mark and UTF-16
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{what} is damaged or not JSON ({str(error)[:100]})") from error
    if not isinstance(parsed, dict):
        raise ModelError(f"{what} must hold a JSON object, not a {type(parsed).__name__}")
    return parsed
