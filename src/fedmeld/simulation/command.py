"""The command, or else the Python call, that repeats an experiment."""

import os
import shlex
from collections.abc import Sequence
from typing import Any

from fedmeld.simulation.setup import Experiment, flag_of
from fedmeld.specs.base import Spec
from fedmeld.strategy import Strategy

_NUMBER_LISTS = ("seeds", "attackers", "lr", "epsilon")


def command_for(settings: Experiment, imports: Sequence[str] = ()) -> str:
    given = {name: _plain(value) for name, value in settings if name in settings.model_fields_set and value is not None}
    given = {name: given[name] for name in sorted(given, key=lambda name: name != "data")}
    items = [item for value in given.values() for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, str | int | float) for item in items):
        return f"fm.{settings.name}({', '.join(f'{name}={value!r}' for name, value in given.items())})"
    words = ["fedmeld", settings.name]
    for name, value in [*given.items(), ("import", list(imports))]:
        if isinstance(value, list) and name in _NUMBER_LISTS:
            # A lone seed needs its comma, or it would be a count.
            value = ",".join(map(str, value)) + "," * (name == "seeds" and len(value) == 1)
        for item in (value or ["none"] * (name == "attacks")) if isinstance(value, list) else [value]:
            words += [flag_of(name), str(item)]
    return shlex.join(words)


class _Named:
    def __init__(self, value: Any) -> None:
        self.text = repr(value) if isinstance(value, Spec | Strategy) else getattr(value, "__name__", "...")

    def __repr__(self) -> str:
        return self.text


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    parts = value.steps if isinstance(value, Strategy) else [value]
    if isinstance(value, os.PathLike) or all(
        isinstance(p, Spec) and p.__module__.startswith("fedmeld.") for p in parts
    ):
        return str(value)
    return value if isinstance(value, str | int | float) else _Named(value)
