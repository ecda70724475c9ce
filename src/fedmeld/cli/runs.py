"""`fedmeld report`, and what `fedmeld inspect` shows of a run."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedmeld.cli.console import print_json, print_table, say


def show_run(folder: Path, last: int, as_json: bool) -> None:
    from fedmeld.checkpoints.overview import overview
    from fedmeld.round.evidence import Suspect

    run = overview(folder)
    if as_json:
        print_json(run)
        return
    say(f"strategy     {run['strategy']}")
    say(f"round        {run['round']}, saved {run['time']}")
    say(f"parameters   {run['parameters']:,}")
    say(f"checkpoints  {len(run['checkpoints'])}, from round {run['checkpoints'][0]} to {run['checkpoints'][-1]}")
    if spent := run["privacy"]:
        say(f"privacy      {spent['summary']}, over {spent['releases']} releases")
    for name, suspect in run["suspects"].items():
        say(f"suspect      {name}: {Suspect(**suspect)}")
    if records := run["history"][-last:] if last else []:
        say("")
        _print_rounds(records)


def report(
    folder: Annotated[Path, typer.Argument(help="A run's checkpoint folder, or a comparison's output.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The folder to write to.")] = None,
) -> None:
    """Write a run or a comparison as one page that works offline, with tables and figures beside it."""
    from fedmeld.comparison.comparison import Comparison
    from fedmeld.comparison.page import RESULTS
    from fedmeld.report.run_page import write_run

    if (folder / RESULTS).exists():
        path = Comparison.load(folder).save(output or folder)
    else:
        path, verdict = write_run(folder, output or folder / "report")
        for line in (f"{verdict.headline}.", *verdict.sentences):
            say(line)
    say(f"Report: {path}")


def _print_rounds(records: list[dict[str, Any]]) -> None:
    from fedmeld.checkpoints.timeline import measures

    measured = list(map(measures, records))
    metrics = list(dict.fromkeys(name for values in measured for name in values))[:8]
    rows = [
        (
            record["round"],
            len(record["accepted"]) if "accepted" in record else "private",
            record.get("f", ""),
            *(f"{values[name]:.4g}" if name in values else "" for name in metrics),
            "; ".join(f"{name}: {reason}" for name, reason in list(record.get("rejected", {}).items())[:3]),
        )
        for record, values in zip(records, measured, strict=True)
    ]
    print_table(["round", "accepted", "f", *metrics, "rejected"], rows)
