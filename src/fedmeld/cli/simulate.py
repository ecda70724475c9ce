"""`fedmeld simulate`."""

import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedmeld.cli.console import AsJson, Imports, complain, import_modules, print_json, print_table, say
from fedmeld.cli.settings import Inputs, gathered, with_flags
from fedmeld.privacy.mechanism import described
from fedmeld.simulation.setup import Setup

if TYPE_CHECKING:
    from fedmeld.simulation.result import Run

_ROUNDS_SHOWN = 10


@with_flags(Setup)
def simulate(
    inputs: Inputs = None,
    checkpoints: Annotated[Path | None, typer.Option(help="A folder in which to save every round.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in that folder.")] = False,
    imports: Imports = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Run federated training on this machine."""
    from fedmeld.simulation.command import command_for
    from fedmeld.simulation.running import Interrupted, run_setup
    from fedmeld.strategy import Strategy

    import_modules(imports)
    setup = gathered(Setup, inputs, flags, imports or ())
    if not as_json:
        Strategy(setup.strategy).privacy.check_accountant()  # its absence must not wait for the last line
    try:
        run = run_setup(setup, checkpoints, resume, True, imports or ())
    except Interrupted as interruption:
        if checkpoints is None:
            interruption.save(checkpoints := Path(time.strftime("fedmeld-run-%Y%m%d-%H%M%S")))
        complain(f"Stopped after round {interruption.run.server.round}. To go on:")
        complain(f"  {command_for(setup, imports or ())} --checkpoints {shlex.quote(str(checkpoints))} --resume")
        raise typer.Exit(130) from None
    if as_json:
        summary = {"strategy": str(run.server.strategy), "metric": run.metric, "final": run.final}
        print_json(summary | {name: getattr(run, name) for name in ("attackers", "diverged", "stopped", "history")})
    else:
        _print(run)
    if run.diverged or run.stopped:
        complain(f"The run {run.diverged or run.stopped}")
        raise typer.Exit(1 if run.diverged else 0)


def _print(run: "Run") -> None:
    records = [record for record in run.history if "evaluation" in record]
    shown = records[:: -max(len(records) // _ROUNDS_SHOWN, 1)][::-1]
    scores = [key for key in run.final if not key.startswith("would_be_")]
    rows = [[record["round"], *(f"{record[key]:.4g}" if key in record else "" for key in scores)] for record in shown]
    print_table(["round", *scores], rows)
    spent = run.server.strategy.privacy.describe(run.server.would_be_epsilon())
    if (epsilon := run.final.get("would_be_record_epsilon")) is not None:
        delta = run.final["would_be_record_delta"]
        if spent:
            spent += f" for each site, and ε = {epsilon:.4g} at δ = {delta:g} for each record"
        else:
            spent = f"{described(epsilon, delta, guaranteed=False)} for each record"
    whose = "personal " * ("personal" in run.final)
    result = f"{run.server.strategy}: {whose}{run.metric} {run.score:.4g} after {run.server.round} rounds"
    say(f"{result}, with {spent}." if spent else f"{result}.")
