"""The errors and the warning that a user can cause."""

import difflib
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path

_PACKAGE = str(Path(__file__).parent)


class FedmeldError(Exception):
    """The base of every error that a user can cause."""


class InvalidValueError(FedmeldError, ValueError):
    """An argument has a value that cannot be used."""


class StrategyError(InvalidValueError):
    """A step, its text or a mix of steps is invalid."""


class ModelError(InvalidValueError):
    """A model or model file cannot be read, written or used."""


class MismatchError(ModelError):
    """A model's tensors have other names, shapes or kinds of number than expected."""


class BadValuesError(ModelError):
    """A model has the right layout, and values that cannot be merged, such as NaN."""


class RoundError(InvalidValueError):
    """The updates cannot be aggregated. Nothing has changed."""


class BudgetError(RoundError):
    """Another round would spend more privacy than the budget allows."""


class DivergedError(RoundError):
    """The new model or a step's state would not be finite."""


class DataError(InvalidValueError):
    """A simulation's data cannot be read or dealt out."""


class CheckpointError(FedmeldError):
    """A run's folder cannot be read or written."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's file is missing or does not match its checksum."""


class FedmeldWarning(UserWarning):
    """The result stands, but something about it needs attention."""


def warn(message: str) -> None:
    """Warn from the first line outside this package."""
    level, frame = 2, sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, FedmeldWarning, stacklevel=level)


def printable(text: object) -> str:
    """Names come from files and clients, and must not be able to steer a terminal or break a document."""
    words = str(text)
    return words if words.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in words)


def listing(items: Iterable[object], most: int = 4) -> str:
    """The first few items, quoted, for a message."""
    shown = [repr(item) for item in islice(items, most + 1)]
    return ", ".join(shown[:most]) + (" and more" if len(shown) > most else "")


def each[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], names: Sequence[str | None]
) -> list[Result]:
    """Apply the function to each model's item, and name the model in any error. None stands for the base model."""
    results: list[Result] = []
    try:
        for item in items:
            results.append(function(item))  # noqa: PERF401 (the count names the model)
    except InvalidValueError as error:
        subject = "The base model" if (name := names[len(results)]) is None else f"Model {name!r}"
        raise type(error)(f"{subject}: {str(error).removesuffix('.')}.") from error.__cause__
    return results


def describe(reasons: Mapping[str, str]) -> str:
    """A few rejections, to end a message with."""
    shown = [f" {name!r}: {reason}." for name, reason in islice(reasons.items(), 3)]
    return "".join(shown) + (f" And {len(reasons) - 3} more." if len(reasons) > 3 else "")


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
