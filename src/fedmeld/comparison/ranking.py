"""From cells to standings. Every choice is made on validation rows; every figure shown is from test rows."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

from fedmeld.comparison.budgets import best_by_budget
from fedmeld.comparison.cells import ALONE, CLEAN, POOLED

Runs = list[dict[str, Any]]
"""The cells of one setting: one for each seed."""

CONSTANT = "commonest class"


@dataclass
class Standing:
    """A strategy's figures, as means over the seeds."""

    strategy: str
    steps: str = ""
    """Its text with f filled in."""
    lr: float = math.nan
    worst: float = math.nan
    """The final value under its worst attack."""
    spread: float = math.nan
    """The standard deviation of that over the seeds."""
    worst_attack: str = ""
    clean: float = math.nan
    worst_tenth: float = math.nan
    """Of the clients, under its worst attack."""
    rounds_to_target: float = math.nan
    """Without attack."""
    attack_success: float = math.nan
    would_be_site_epsilon: float = math.inf
    """What a run would cost with secret noise. A simulation's own is repeatable."""
    would_be_record_epsilon: float = math.inf
    """Likewise for each row, under `dp_sgd`, at the site where it is highest."""
    seconds: float = math.nan
    """Of processor time, for a run without attack."""
    diverged: int = 0
    failure: str | None = None
    by_attack: dict[str, float] = field(default_factory=dict)
    merits: list[float] = field(default_factory=list)
    """The worst case on validation rows for each seed, signed so that higher is better."""

    @property
    def merit(self) -> float:
        return fmean(self.merits) if self.merits and not math.isnan(sum(self.merits)) else -math.inf


@dataclass
class Scenario:
    partition: str
    attackers: int
    standings: list[Standing]
    """The best first."""
    baselines: dict[str, float]
    runs: dict[tuple[str, str], Runs]
    """By strategy and attack, at each strategy's chosen rate."""

    @property
    def title(self) -> str:
        return f"{self.partition}, {self.attackers} attacker{'s' * (self.attackers != 1)}"


def _mean(values: Sequence[float]) -> float:
    return fmean(values) if values else math.nan


def _deviation(values: Sequence[float]) -> float:
    return stdev(values) if len(values) > 1 and math.isfinite(sum(values)) else math.nan


class Ranking:
    def __init__(self, results: Mapping[str, Any]) -> None:
        self.results, self.metric, self.sign = results, results["metric"], results["sign"]
        cells: dict[tuple[str, int], dict[str, dict[float, dict[str, Runs]]]] = defaultdict(dict)
        for cell in results["cells"]:
            by_rate = cells[cell["partition"], cell["attackers"]].setdefault(cell["strategy"], {})
            by_rate.setdefault(cell["lr"], {}).setdefault(cell["attack"], []).append(cell)
        baselines = {partition: self._baselines(cells[partition, 0]) for partition, _ in list(cells)}
        cells = {place: {k: v for k, v in found.items() if k not in (ALONE, POOLED)} for place, found in cells.items()}
        cells = {place: found for place, found in cells.items() if found}
        self.target: float = self._usual_target(cells) if results["target"] is None else results["target"]
        self.scenarios = [self._scenario(*place, found, baselines[place[0]]) for place, found in cells.items()]
        self.standings = _best_first([self._overall(label) for label in next(iter(cells.values()))])
        each = [scenario.baselines for scenario in self.scenarios]
        finished = {standing.strategy: standing for standing in self.standings if standing.merit > -math.inf}
        self.budgets = best_by_budget(results.get("budgets", {}), finished)
        """For each kind of privacy and each ε, the best strategy."""
        self.baselines = {name: _mean([found[name] for found in each]) for name in each[0]}

    def value(self, cell: Mapping[str, Any], rows: str = "test") -> float:
        """A run that overflowed before its end is worth no more than a constant answer."""
        scores, constant = cell.get(rows, {}), self.results["constant"][rows]
        value: float = scores.get("personal", scores.get(self.metric, math.nan))
        overflowed = cell["status"] == "diverged" and (cell["finished"] < self.results["rounds"] or math.isnan(value))
        if overflowed and constant is not None and not self.sign * value < self.sign * constant:
            return float(constant)
        return value

    def leaders(self) -> list[Standing]:
        """The best, and those that it cannot be told apart from. Given budgets, of those within the strictest."""
        from scipy.special import stdtrit

        usable = [standing for standing in self.standings if standing.merit > -math.inf]
        if budgets := self.results.get("budgets"):
            strictest = min(epsilon for _, epsilon in budgets.values())
            usable = [s for s in usable if s.strategy in budgets and budgets[s.strategy][1] == strictest]
        least = 4 / self.results["rows"]["validation"] if self.results["classes"] and self.sign > 0 else 0

        def close(other: Standing) -> bool:
            gaps = [best - merit for best, merit in zip(usable[0].merits, other.merits, strict=True)]
            if fmean(gaps) <= least:
                return True
            # A ruined strategy varies so much from seed to seed that a t-test alone would spare it.
            if len(gaps) == 1 or min(gaps) > 0.05 * abs(self._gain(usable[0].merit)):
                return False
            return bool(fmean(gaps) <= stdtrit(len(gaps) - 1, 0.975) * stdev(gaps) / math.sqrt(len(gaps)))

        return list(filter(close, usable))

    def _gain(self, merit: float) -> float:
        """Over a constant answer."""
        constant = self.results["constant"]["validation"]
        return abs(merit) if constant is None else float(merit - self.sign * constant)

    def _merit(self, runs: Runs) -> float:
        merit = self.sign * _mean([self.value(cell, "validation") for cell in runs])
        return -math.inf if math.isnan(merit) else merit

    def _usual_target(self, cells: Mapping[Any, dict[str, dict[float, dict[str, Runs]]]]) -> float:
        """95% of the way from a constant answer to the best clean result, where that is hardest."""
        best = min(
            max(self._merit(attacks[CLEAN]) for rates in found.values() for attacks in rates.values())
            for found in cells.values()
        )
        return float(f"{self.sign * (best - 0.05 * self._gain(best)):.3g}")

    def _baselines(self, cells: dict[str, dict[float, dict[str, Runs]]]) -> dict[str, float]:
        runs = {
            name: max((found[CLEAN] for found in cells[name].values()), key=self._merit) for name in (POOLED, ALONE)
        }
        baselines = {name: _mean(list(map(self.value, found))) for name, found in runs.items()}
        baselines[f"{ALONE}, on its own rows"] = _mean([_number(cell.get("own_rows")) for cell in runs[ALONE]])
        return baselines | {
            CONSTANT if self.results["classes"] else "the mean": _number(self.results["constant"]["test"])
        }

    def _scenario(
        self,
        partition: str,
        attackers: int,
        cells: dict[str, dict[float, dict[str, Runs]]],
        baselines: dict[str, float],
    ) -> Scenario:
        tuned = {
            label: max(rates.values(), key=lambda attacks: min(map(self._merit, attacks.values())))
            for label, rates in cells.items()
        }
        runs = {(label, attack): found for label, attacks in tuned.items() for attack, found in attacks.items()}
        return Scenario(partition, attackers, _best_first(list(map(self._standing, tuned.values()))), baselines, runs)

    def _standing(self, attacks: dict[str, Runs]) -> Standing:
        clean, everything = attacks[CLEAN], [cell for runs in attacks.values() for cell in runs]
        standing = Standing(clean[0]["strategy"], clean[0]["steps"], clean[0]["lr"])
        standing.by_attack = {attack: _mean(list(map(self.value, runs))) for attack, runs in attacks.items()}
        standing.clean, standing.diverged = (
            standing.by_attack[CLEAN],
            sum(c["status"] == "diverged" for c in everything),
        )
        standing.failure = next((cell["message"] for cell in everything if cell["status"] == "failed"), None)
        if standing.failure:
            return standing
        standing.worst_attack = min(attacks, key=lambda attack: _or_least(self.sign * standing.by_attack[attack]))
        worst = attacks[standing.worst_attack]
        standing.worst, standing.spread = (
            standing.by_attack[standing.worst_attack],
            _deviation(list(map(self.value, worst))),
        )
        tenths = [cell["test"].get("personal_worst", cell["test"].get("clients_worst", math.nan)) for cell in worst]
        standing.worst_tenth = _mean(tenths)
        standing.rounds_to_target = _mean([self._rounds_to_target(cell["curve"]) for cell in clean])
        successes = [
            [c["test"]["attack_success"] for c in runs if "attack_success" in c["test"]] for runs in attacks.values()
        ]
        standing.attack_success = max((fmean(found) for found in successes if found), default=math.nan)
        costs = (cell.get("would_be_site_epsilon", cell.get("epsilon")) for cell in everything)  # format 1's name
        standing.would_be_site_epsilon = max(math.inf if cost is None else cost for cost in costs)
        standing.would_be_record_epsilon = max(c["test"].get("would_be_record_epsilon", math.inf) for c in everything)
        standing.seconds = min(cell["seconds"] for cell in clean)
        standing.merits = [
            self.sign * self.value(cell, "validation") for cell in min(attacks.values(), key=self._merit)
        ]
        return standing

    def _rounds_to_target(self, curve: Sequence[Sequence[float]]) -> float:
        return next((round for round, value in curve if self.sign * value >= self.sign * self.target), math.inf)

    def _overall(self, label: str) -> Standing:
        """Means over the scenarios. Its text, rate and worst attack are those of its hardest."""
        pairs = [(sc, standing) for sc in self.scenarios for standing in sc.standings if standing.strategy == label]
        each = [standing for _, standing in pairs]
        hardest = min(pairs, key=lambda pair: (-pair[0].attackers, pair[1].merit))[1]
        overall = Standing(label, hardest.steps, hardest.lr, worst_attack=hardest.worst_attack)
        for name in ("worst", "clean", "worst_tenth", "rounds_to_target", "attack_success", "seconds"):
            setattr(overall, name, _mean([getattr(standing, name) for standing in each]))
        overall.would_be_site_epsilon = max(standing.would_be_site_epsilon for standing in each)
        overall.would_be_record_epsilon = max(standing.would_be_record_epsilon for standing in each)
        overall.by_attack = {attack: _mean([s.by_attack[attack] for s in each]) for attack in hardest.by_attack}
        overall.diverged = sum(standing.diverged for standing in each)
        overall.failure = next((standing.failure for standing in each if standing.failure), None)
        if not overall.failure:
            overall.merits = list(map(fmean, zip(*(standing.merits for standing in each), strict=True)))
            worst = [map(self.value, scenario.runs[label, standing.worst_attack]) for scenario, standing in pairs]
            overall.spread = _deviation(list(map(fmean, zip(*worst, strict=True))))
        return overall


def _number(value: float | None) -> float:
    return math.nan if value is None else value


def _or_least(value: float) -> float:
    return -math.inf if math.isnan(value) else value


def _best_first(standings: list[Standing]) -> list[Standing]:
    return sorted(standings, key=lambda standing: -standing.merit)
