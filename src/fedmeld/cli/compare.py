"""`fedmeld compare` and `fedmeld demo`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from fedmeld.cli.console import AsJson, Imports, complain, import_modules, say
from fedmeld.cli.settings import Inputs, gathered, with_flags
from fedmeld.comparison.grid import Grid

Output = Annotated[Path, typer.Option("--output", "-o", help="The folder for the report and the finished runs.")]


@with_flags(Grid)
def compare(
    inputs: Inputs = None,
    output: Output = Path("fedmeld-results"),
    jobs: Annotated[int | None, typer.Option(min=1, help="Processes. By default one for each processor.")] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster instead.")] = None,
    imports: Imports = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Find the strategy that does best on your data, under attacks and skew."""
    import_modules(imports)
    _run(gathered(Grid, inputs, flags, imports or ()), output, jobs, ray, imports or (), as_json)


def demo(output: Output = Path("fedmeld-demo")) -> None:
    """Compare strategies on handwritten digits: 20 clients with skewed labels, of which 4 attack."""
    _run(Grid(data="digits", partitions=("dirichlet(0.5)",), lr=(0.2,)), output)


def _run(
    grid: Grid,
    output: Path,
    jobs: int | None = None,
    ray: str | None = None,
    imports: Sequence[str] = (),
    as_json: bool = False,
) -> None:
    from fedmeld.comparison.comparison import compare_grid
    from fedmeld.comparison.page import RESULTS
    from fedmeld.report.files import PAGE

    try:
        comparison = compare_grid(grid, output, jobs, ray, True, imports)
    except KeyboardInterrupt:
        complain(f"Stopped. The finished runs are in {output}, and the same command goes on from there.")
        raise typer.Exit(130) from None
    typer.echo((output / RESULTS).read_bytes() if as_json else str(comparison))
    if not as_json:
        say(f"Report: {output / PAGE}")
    if not comparison.leaders:
        raise typer.Exit(1)
