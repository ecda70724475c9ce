"""What a table's cells mean: numbers as people write them, missing values, or categories."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from fedmeld.data.table_files import key_of
from fedmeld.errors import DataError
from fedmeld.models.tensors import Array

MISSING = frozenset({"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "?", "-", "–", "—", ".", "\\n"})

_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
_WHOLE = re.compile(r"^\s*(-?\d+)[.,](?!000\b)0+\s*$")  # three zeros may be a thousand
_UNIT = re.compile(r" ?([$€£¥%]) ?")
_STYLES = {  # by the decimal mark
    ".": re.compile(rf"{_PLAIN.pattern}|[+-]?[1-9]\d{{0,2}}([, ']\d{{3}})+(\.\d*)?"),
    ",": re.compile(r"[+-]?(\d+,?\d*|,\d+)(e[+-]?\d+)?|[+-]?[1-9]\d{0,2}([. ']\d{3})+(,\d*)?"),
}

Where = Callable[[int], str]
"""Says where a row of the column is, for a message."""


def distinct(cells: Array) -> tuple[list[str], Array]:
    """Each different text, and which of them each cell holds."""
    places: dict[str, int] = {}
    codes = np.fromiter((places.setdefault(cell, len(places)) for cell in cells.tolist()), np.int64, len(cells))
    return list(places), codes


def meaning(parts: Sequence[Array], where: Where, categorical: bool) -> Array:
    """A column from several files: float64 with NaN where missing, or text with "" where missing."""
    numbers: list[Array] = []
    for part in () if categorical else parts:
        found = _numbers(part, lambda row: where(sum(map(len, numbers)) + row))
        if found is None:
            break
        numbers.append(found)
    if len(numbers) == len(parts):
        return np.concatenate(numbers)
    texts, codes = distinct(np.concatenate(same_codes(parts)))
    keys = np.array(["" if key in MISSING else key for key in map(key_of, texts)], object)
    if not categorical:
        _refuse_stray_text(keys, codes, where)
    merged: Array = keys[codes]
    return merged


def same_codes(parts: Sequence[Array]) -> list[Array]:
    """Each file's cells as text, with 3.0 written as 3, unless one file tells them apart, as ICD codes do."""
    found = [
        distinct(part if part.dtype == object else np.array([f"{x:.15g}" for x in part.tolist()], object))
        for part in parts
    ]
    whole = [[_WHOLE.sub(r"\1", text) for text in texts] for texts, _ in found]
    spellings = [Counter(_WHOLE.sub(r"\1", text) for text in set(map(str.strip, texts))) for texts, _ in found]
    apart = {code for counts in spellings for code, count in counts.items() if count > 1}
    return [
        np.array([text if code in apart else code for text, code in zip(texts, plain, strict=True)], object)[codes]
        for (texts, codes), plain in zip(found, whole, strict=True)
    ]


def _bare(text: str) -> str:
    return re.sub(r"^\((.*)\)$", r"-\1", key_of(text).replace("−", "-").replace("’", "'"))


def _numbers(part: Array, where: Where) -> Array | None:
    """One file's cells, if all are numbers in one style."""
    if part.dtype != object:
        return part
    texts, codes = distinct(part)
    cells = ["" if key_of(text) in MISSING or key_of(text) == "none" else _bare(text) for text in texts]
    units = {"".join(_UNIT.findall(cell)) for cell in cells if cell}
    if len(units - {""}) > 1 or units == {"", "%"}:
        return None
    cells = [_UNIT.sub("", cell) for cell in cells]
    readings = [
        np.array([float(re.sub(rf"[^\d{mark}e+-]", "", cell).replace(",", ".") or "nan") for cell in cells])
        for mark, style in _STYLES.items()
        if all(style.fullmatch(cell) for cell in cells if cell)
    ]
    if len(readings) == 2 and not all(_PLAIN.fullmatch(cell) for cell in cells if cell):
        for code in np.flatnonzero(np.abs(readings[0] - readings[1]) > 0)[:1].tolist():
            raise DataError(
                f"{where(int(np.argmax(codes == code)))} holds {texts[code]!r}, which could be {readings[0][code]:g} "
                f"or {readings[1][code]:g}. Save the numbers without thousands separators, with a decimal point."
            )
    if readings and np.isinf(readings[0]).any():
        raise DataError(f"{where(int(np.isinf(readings[0][codes]).argmax()))} holds a number that is too large.")
    return readings[0][codes] / (100 if units == {"%"} else 1) if readings else None


def _refuse_stray_text(keys: Array, codes: Array, where: Where) -> None:
    """A typo must not silently turn a column of measurements into categories."""
    numeric = np.array([any(style.fullmatch(_UNIT.sub("", _bare(key))) for style in _STYLES.values()) for key in keys])
    if np.count_nonzero(numeric[codes]) > 0.5 * np.count_nonzero(keys[codes] != ""):
        odd = ~numeric & (keys != "")
        if not odd.any():
            odd = np.array([bool(key) and not _PLAIN.fullmatch(key) for key in keys])
        row = int(odd[codes].argmax())
        raise DataError(
            f"{where(row)} holds {keys[codes[row]]!r:.40} among numbers that are written otherwise. "
            "Correct it, empty it if the value is missing, or list the column in categories or ignore."
        )
