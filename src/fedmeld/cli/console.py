"""What all commands share: printing, progress and importing users' steps."""

import codecs
import importlib
import io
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
Buffers = Annotated[
    list[str] | None, typer.Option("--buffers", metavar="PATTERN", help="Statistics beyond BatchNorm's.")
]
Frozen = Annotated[list[str] | None, typer.Option("--frozen", metavar="PATTERN", help="Tensors that nobody trained.")]
Trained = Annotated[
    list[str] | None, typer.Option("--trained", metavar="PATTERN", help="Tensors that only look like statistics.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_IN_ASCII = str.maketrans({
    "α": "alpha", "β": "beta", "γ": "gamma", "δ": "delta", "ε": "epsilon", "η": "eta", "λ": "lambda", "μ": "mu",
    "σ": "sigma", "τ": "tau", "Δ": "Delta", "Σ": "Sum", "∇": "grad ", "√": "sqrt", "±": "+/-", "×": "x", "·": "*",
    "−": "-", "–": "-", "←": "<-", "≤": "<=", "≥": ">=", "‖": "|", "′": "'", "…": "...", "⌊": "floor(", "⌋": ")",
    "²": "^2", "⁺": "+", "ᵢ": "_i", "₀": "_0", "₁": "_1", "₂": "_2", "½": "1/2",
})  # fmt: skip


def import_modules(modules: Sequence[str] | None) -> None:
    sys.path.append(str(Path.cwd()))  # for `--model module:factory`
    for module in modules or ():
        folder, name = (Path(module).parent, Path(module).stem) if module.endswith(".py") else (Path(), module)
        sys.path.insert(0, str(folder.resolve()))
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise InvalidValueError(f"Cannot import {module!r}: {error}.") from error


def spell_out_what_the_console_lacks() -> None:
    """Many consoles, such as Windows' cp1252 and cp437, have no Greek letters or mathematical signs."""
    codecs.register_error("fedmeld.spell", _spelled)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="fedmeld.spell")


def _spelled(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return error.object[error.start : error.end].translate(_IN_ASCII).encode(
        "ascii", "backslashreplace"
    ).decode(), error.end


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
