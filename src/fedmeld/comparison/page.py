"""A comparison's page, tables and figures."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedmeld.comparison.budgets import WHOM
from fedmeld.comparison.cells import CLEAN
from fedmeld.comparison.ranking import Ranking, Scenario
from fedmeld.comparison.verdict import formatter, table_of, verdict_of
from fedmeld.report import charts
from fedmeld.report.files import PAGE, as_csv, as_latex, page, write_all
from fedmeld.report.svg import Figure, sheet

RESULTS = "results.json"


def ranking_rows(ranking: Ranking) -> list[dict[str, Any]]:
    """Each strategy's standing overall, and then in each setting."""
    groups = [("all", "all", ranking.standings), *((s.partition, s.attackers, s.standings) for s in ranking.scenarios)]
    return [
        {"partition": partition, "attackers": attackers, "rank": rank}
        | {name: value for name, value in asdict(standing).items() if not isinstance(value, dict | list)}
        for partition, attackers, standings in groups
        for rank, standing in enumerate(standings, 1)
    ]


def write_comparison(ranking: Ranking, folder: Path) -> Path:
    results, table = ranking.results, table_of(ranking, ranking.standings, ranking.baselines)
    views = [_view(ranking, scenario) for scenario in ranking.scenarios]
    figures = {}
    for view in views:
        figures[f"heat map {view['title']}"] = view["heat_map"]
        both = [sheet("", view["curves"], 1030), sheet("", view["curve_key"], 1030)]
        figures[f"curves {view['title']}"] = sheet("Learning curves", both, 0)
        figures[f"labels {view['title']}"] = sheet("Labels", [view["mix"][0], sheet("", view["mix"][1], 500)], 0)
    if budgets := _budgets(ranking):
        figures["score against epsilon"] = sheet("Score against ε", [budgets[0], sheet("", budgets[1], 330)], 0)
    cells = [
        {name: value for name, value in cell.items() if not isinstance(value, dict | list)}
        | {f"{rows}_{name}": value for rows in ("test", "validation") for name, value in cell.get(rows, {}).items()}
        for cell in results["cells"]
    ]
    standings = ranking_rows(ranking)
    finite = [
        {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in r.items()} for r in standings
    ]
    seeds = len({cell["seed"] for cell in results["cells"]})
    private = [
        standing
        for standing in ranking.standings
        if math.isfinite(min(standing.would_be_site_epsilon, standing.would_be_record_epsilon))
    ]
    texts = {
        RESULTS: json.dumps({**results, "ranking": finite}, allow_nan=False),
        "ranking.csv": as_csv(standings),
        "cells.csv": as_csv(cells),
        "ranking.tex": as_latex(*table),
        PAGE: page(
            "comparison.html", verdict=verdict_of(ranking), table=table, views=views, results=results, seeds=seeds,
            private=private, budgets=budgets, whom=WHOM,
        ),
    }  # fmt: skip
    return write_all(folder, texts, figures)


def _view(ranking: Ranking, scenario: Scenario) -> dict[str, Any]:
    results, shown, sign = ranking.results, formatter(ranking.metric), ranking.sign
    styles = {standing.strategy: place for place, standing in enumerate(ranking.standings)}
    values = {s.strategy: {_named(attack): value for attack, value in s.by_attack.items()} for s in scenario.standings}
    known = sorted(sign * value for cells in values.values() for value in cells.values() if math.isfinite(value)) or [0]
    floor = known[0] if results["constant"]["test"] is None else sign * results["constant"]["test"]
    ends = sign * min(floor, known[len(known) // 2]), sign * known[-1]
    mix = results["label_mix"][scenario.partition]
    return {
        "title": scenario.title,
        "table": table_of(ranking, scenario.standings, scenario.baselines),
        "heat_map": charts.heat_map("Strategies against attacks", values, shown, *ends, sign),
        "curves": _curves(ranking, scenario, styles, shown, ends[0]),
        "curve_key": [charts.line_key(style, label) for label, style in styles.items()],
        "mix": charts.label_mix(mix, results["classes"]),
        "clients_shown": len(mix),
        "influence": [
            {"title": f"{standing.strategy}, under {_named(attack)}", "hidden": cell["timeline"]["hidden"]}
            | {"chart": charts.client_rounds(cell["timeline"], "influence", cell["attacking"])}
            for standing in scenario.standings
            for attack in [standing.worst_attack or CLEAN]
            for cell in scenario.runs[standing.strategy, attack][:1]
            if cell.get("timeline", {}).get("clients")
        ],
    }


def _budgets(ranking: Ranking) -> tuple[Figure, list[Figure]] | None:
    """The chart of score against ε, and its key."""
    if not ranking.budgets:
        return None
    points = {f"each {kind}": [(e, s.worst) for e, s in found.items()] for kind, found in ranking.budgets.items()}
    largest = max(epsilon for found in ranking.budgets.values() for epsilon in found)
    for plain in [s for s in ranking.standings if s.strategy not in ranking.results["budgets"] and not s.failure][:1]:
        points["no privacy"] = [(0, plain.worst), (largest, plain.worst)]
    lines = [charts.Line(style, [found]) for style, found in enumerate(points.values())]
    chart = charts.curves(ranking.metric.replace("_", " "), lines, formatter(ranking.metric), axis="ε")
    return chart, [charts.line_key(style, label) for style, label in enumerate(points)]


def _named(attack: str) -> str:
    return "no attack" if attack == CLEAN else attack


def _curves(
    ranking: Ranking, scenario: Scenario, styles: dict[str, int], shown: Callable[[float], str], worst: float
) -> list[Figure]:
    lines = {
        attack: [
            charts.Line(style, [cell["curve"] for cell in scenario.runs[label, attack] if cell.get("curve")])
            for label, style in styles.items()
        ]
        for attack in scenario.standings[0].by_attack
    }
    values = [value for found in lines.values() for line in found for run in line.runs for _, value in run] or [0]
    # A diverging error would flatten every other curve.
    span = min(values), max(values) if ranking.sign > 0 else min(max(values), max(1.3 * worst, min(values)))
    return [
        charts.curves(_named(attack), found, lambda value: shown(value).replace(".0%", "%"), span)
        for attack, found in lines.items()
    ]
