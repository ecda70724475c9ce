"""What all commands share: printing, progress and importing users' steps."""

import importlib
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from fedmeld.errors import InvalidValueError
from fedmeld.errors import printable as printable
from fedmeld.progress import progress_bar as progress_bar

Imports = Annotated[
    list[str] | None, typer.Option("--import", metavar="MODULE", help="A module or .py file with steps of your own.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def import_modules(modules: Sequence[str] | None) -> None:
    sys.path.append(str(Path.cwd()))  # for `--model module:factory`
    for module in modules or ():
        folder, name = (Path(module).parent, Path(module).stem) if module.endswith(".py") else (Path(), module)
        sys.path.insert(0, str(folder.resolve()))
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise InvalidValueError(f"Cannot import {module!r}: {error}.") from error


def say(text: str) -> None:
    typer.echo(printable(text))


def complain(text: str) -> None:
    typer.echo(printable(text), err=True)


def print_json(content: Any) -> None:
    typer.echo(json.dumps(content, indent=2, allow_nan=False))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(Text(printable(h)), overflow="fold") for h in headers), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)
