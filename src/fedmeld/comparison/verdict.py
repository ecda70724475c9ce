"""A comparison in words and as a table, the same for the page, the terminal and LaTeX."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fedmeld.comparison.budgets import in_words
from fedmeld.comparison.ranking import Ranking, Standing
from fedmeld.report.files import Verdict

_SHARES = ("accuracy", "balanced_accuracy", "attack_success")


def formatter(metric: str) -> Callable[[float], str]:
    return lambda value: "–" if math.isnan(value) else f"{value:.1%}" if metric in _SHARES else f"{value:.4g}"


def _epsilon(value: float) -> str:
    return f"{value:.3g}" if math.isfinite(value) else "–"


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[str]]
    baselines: list[list[str]]


def table_of(ranking: Ranking, standings: Sequence[Standing], baselines: Mapping[str, float]) -> Table:
    """A column in which no strategy has a value is left out."""
    shown, cells = formatter(ranking.metric), ranking.results["cells"]
    tuned = len({cell["lr"] for cell in cells}) > 1

    def row(s: Standing) -> dict[str, str]:
        spread = "" if math.isnan(s.spread) else f" ± {shown(s.spread).rstrip('%')}"
        rounds = "never" if math.isinf(s.rounds_to_target) else f"{s.rounds_to_target:.0f}"
        figures = {
            "worst case": shown(s.worst) + spread,
            "no attack": shown(s.clean),
            "worst attack": s.worst_attack,
            "worst tenth": shown(s.worst_tenth),
            "backdoor": formatter("attack_success")(s.attack_success),
            f"rounds to {shown(ranking.target)}": rounds,
            "would-be ε, site": _epsilon(s.would_be_site_epsilon),
            "would-be ε, row": _epsilon(s.would_be_record_epsilon),
            "lr": f"{s.lr:g}" if tuned else "–",
            "seconds": f"{s.seconds:.2g}" if s.seconds < 100 else f"{s.seconds:.0f}",
            "diverged": str(s.diverged or "–"),
        }
        return {"strategy": s.strategy} | (
            dict.fromkeys(figures, "–") | {"worst case": "failed"} if s.failure else figures
        )

    rows = list(map(row, standings))
    headers = [name for name in rows[0] if name == "no attack" or any(row[name] != "–" for row in rows)]
    below = [
        {"strategy": name, "no attack": shown(value)} for name, value in baselines.items() if not math.isnan(value)
    ]
    return Table(headers, *([[row.get(name, "") for name in headers] for row in group] for group in (rows, below)))


def verdict_of(ranking: Ranking) -> Verdict:
    shown, leaders = formatter(ranking.metric), ranking.leaders()
    failures = [f"{s.strategy} failed: {s.failure}" for s in ranking.standings if s.failure]
    if not leaders:
        return Verdict("No strategy finished", failures, {})
    best, metric = leaders[0], ranking.metric.replace("_", " ")
    sentences = [f"Its {metric} is {shown(best.clean)} without attack."]
    if len(best.by_attack) > 1:
        sentences = [f"Its {metric} is {shown(best.worst)} in the worst case, and {shown(best.clean)} without attack."]
    if len({cell["lr"] for cell in ranking.results["cells"]}) > 1:
        sentences.append(f"Its best rate for the clients is lr={best.lr:g}.")
    plain = next((s for s in ranking.standings if s.steps == "mean" and not s.failure), best)
    if plain is not best:
        sentences.append(
            f"The plain mean has {shown(plain.worst)}" + f" and {shown(plain.clean)}" * (len(best.by_attack) > 1) + "."
        )
    if ranking.budgets:
        sentences.insert(
            0, f"It is the best at ε = {ranking.results['budgets'][best.strategy][1]:g}, the strictest budget."
        )
        sentences += in_words(
            {kind: {e: s.worst for e, s in found.items()} for kind, found in ranking.budgets.items()}, shown
        )
    if len(ranking.scenarios) > 1:
        sentences.append(f"These are means over {len(ranking.scenarios)} settings.")
    if len(best.merits) == 1 and len(ranking.standings) > 1:
        sentences.append("With one seed, the leaders cannot be told apart from chance.")
    elif len(leaders) > 1:
        rivals = "; ".join(standing.strategy for standing in leaders[1:])
        sentences.append(f"With {len(best.merits)} seeds it cannot be told apart from: {rivals}.")
    elif len(ranking.standings) > 1:
        sentences.append(
            f"It is clearly ahead of the others{' at that ε' * bool(ranking.budgets)} over {len(best.merits)} seeds."
        )
    sentences += [
        f"Its worst case is no better than this baseline: {name}, with {shown(value)}."
        for name, value in list(ranking.baselines.items())[1::2]
        if ranking.sign * best.worst <= ranking.sign * value
    ]
    needs = "".join(f", {name}={name}" for name in ranking.results["callables"].get(best.strategy, ()))
    if needs:
        sentences.append("It needs the server to hold some rows of its own.")
    lines = {
        "Python": f"server = fm.Server(model, {best.steps!r}{needs})",
        "Flower": f"strategy = MeldStrategy({best.steps!r}{needs})",
    }
    return Verdict(f"Use {best.strategy}", sentences + failures, lines)
