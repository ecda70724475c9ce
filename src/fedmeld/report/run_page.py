"""The page, table and figures of any checkpointed run: a server's, a simulation's or Flower's."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedmeld.checkpoints.overview import overview
from fedmeld.checkpoints.snapshot import unsealed
from fedmeld.checkpoints.timeline import measures, timeline
from fedmeld.report import charts
from fedmeld.report.files import PAGE, Verdict, as_csv, page, write_all
from fedmeld.report.svg import sheet
from fedmeld.round.evidence import Suspect
from fedmeld.simulation.store import SIMULATION

_MOST_CURVES = 12
_MOST_FINDINGS = 20


def write_run(folder: Path, output: Path) -> tuple[Path, Verdict]:
    run = overview(folder)
    simulated = unsealed(folder / SIMULATION) if (folder / SIMULATION).exists() else {}
    history, measured = run["history"], [measures(record) for record in run["history"]]
    series = defaultdict(list)
    for record, values in zip(history, measured, strict=True):
        for name, value in values.items():
            series[name].append((record["round"], value))
    names = sorted(series, key=lambda name: name != simulated.get("metric"))[:_MOST_CURVES]
    curves = [charts.curves(name, [charts.Line(0, [series[name]])], "{:.3g}".format) for name in names]
    clients, attackers = timeline(history), simulated.get("attackers", ())
    maps = {
        kind: charts.client_rounds(clients, kind, attackers) for kind in ("influence", "norm") if clients["clients"]
    }
    mix = charts.label_mix(simulated["label_mix"], simulated["classes"]) if simulated else None
    verdict = _verdict(run, clients["clients"], {name: series[name][-1][1] for name in names[:4]})

    rows = [
        {"round": record["round"], "time": record.get("time")}
        | {key: len(record[key]) for key in ("accepted", "rejected") if key in record}
        | {f"metric {name}": value for name, value in values.items()}
        for record, values in zip(history, measured, strict=True)
    ]
    by_client = [
        {"round": record["round"], "client": name}
        | {key: record.get(key, {}).get(name) for key in ("influence", "norms", "rejected")}
        for record in history
        for name in record.get("influence", {}) | record.get("rejected", {})
    ]
    command = simulated.get("command") or f"fm.Server(model, {run['strategy']!r})"
    texts = {
        "summary.json": json.dumps(run),
        "rounds.csv": as_csv(rows),
        "clients.csv": as_csv(by_client),
        PAGE: page(
            "run.html", verdict=verdict, run=run, curves=curves, maps=maps, clients=clients, mix=mix, command=command
        ),
    }
    figures = {kind: sheet(kind, [chart, sheet("", key, 700)], 0) for kind, (chart, key) in maps.items()}
    return write_all(output, texts, figures | ({"curves": sheet("Curves", curves, 1030)} if curves else {})), verdict


def _verdict(run: dict[str, Any], clients: Sequence[dict[str, Any]], latest: dict[str, float]) -> Verdict:
    findings = [f"Client {name}: {Suspect(**suspect)}." for name, suspect in run["suspects"].items()]
    if findings:
        headline = f"{len(findings)} client{'s need' if len(findings) > 1 else ' needs'} a look"
    else:
        headline = "No client stands out" if clients else f"{run['round']} rounds finished"
    sentences = findings[:_MOST_FINDINGS] + [f"And {len(findings) - _MOST_FINDINGS} more."] * (
        len(findings) > _MOST_FINDINGS
    )
    losses = [values["loss"] for values in map(measures, run["history"]) if "loss" in values]
    if len(losses) > 2 and losses[-1] >= losses[0]:
        headline = "The model is not learning" + (f", and {headline}" if findings else "")
        sentences.append(f"The loss went from {losses[0]:.4g} to {losses[-1]:.4g}.")
    if latest:
        sentences.append(f"At the last measure: {', '.join(f'{name} {value:.4g}' for name, value in latest.items())}.")
    if spent := run["privacy"]:
        sentences.append(f"Privacy: {spent['summary']}.")
    return Verdict(headline, sentences, {})
