"""The command's entry point."""

import sys
import warnings
from typing import Annotated

import typer
import typer.core

from fedmeld import __version__
from fedmeld.cli.aggregate import aggregate
from fedmeld.cli.compare import compare, demo
from fedmeld.cli.console import complain, spell_out_what_the_console_lacks
from fedmeld.cli.inspect import inspect
from fedmeld.cli.privacy import privacy
from fedmeld.cli.runs import report
from fedmeld.cli.simulate import simulate
from fedmeld.cli.steps import list_steps
from fedmeld.errors import FedmeldError, FedmeldWarning

typer.core.HAS_RICH = False  # or typer 0.20 escapes the brackets of plain help as if it were markup
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (aggregate, simulate, compare, demo, inspect, report, privacy):
    app.command()(command)
app.command("list")(list_steps)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fedmeld {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Federated-learning aggregation: turn the clients' models into the next global model."""


def main() -> None:
    spell_out_what_the_console_lacks()
    with warnings.catch_warnings():
        warnings.simplefilter("default", FedmeldWarning)
        warnings.showwarning = lambda message, *_, **__: complain(f"Warning: {message}")
        try:
            app(prog_name="fedmeld")
        except (FedmeldError, OSError) as error:
            complain(f"Error: {error}")
            sys.exit(1)
