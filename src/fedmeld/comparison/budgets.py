"""Comparing privacy budgets: the private forms of each strategy to try, and what each budget costs in score."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from fedmeld.comparison.grid import Grid
from fedmeld.errors import StrategyError
from fedmeld.steps.averages import Mean
from fedmeld.steps.dp_sgd import DPSGD
from fedmeld.steps.privacy import PrivateMean
from fedmeld.strategy import Strategy

CLIPS = {"record": (0.5, 2.0), "site": (0.1, 1.0)}
"""The clipping bounds that are tried for each kind."""

WHOM = {
    "record": "dp_sgd protects each row at a site, from everyone else, the server included. "
    "A person with several rows is protected less.",
    "site": "private_mean protects all that a site sends, from whoever sees the models. "
    "The server sees every update, and must be trusted.",
}


class Private(NamedTuple):
    kind: str
    epsilon: float
    strategy: Strategy


def private_strategies(grid: Grid) -> dict[str, Private]:
    """By their text. There are none unless the grid has budgets."""
    plain = map(Strategy.of, grid.strategies or ["mean"]) if grid.epsilon else ()
    return {str(form.strategy): form for strategy in plain for form in _forms(grid, strategy)}


def _forms(grid: Grid, plain: Strategy) -> Iterator[Private]:
    """For each budget, those that can be mixed with the strategy and the grid's way of training."""
    for epsilon in sorted(set(grid.epsilon)):
        for kind, clips in CLIPS.items():
            for clip in clips:
                settings: dict[str, Any] = {"clip": clip, "epsilon": epsilon, "rounds": grid.rounds}
                steps = list(plain.steps)
                if kind == "record" and not grid.train:
                    steps.insert(bool(plain.sampler), DPSGD(**settings))
                elif kind == "site" and type(plain.rule) is Mean:
                    steps[steps.index(plain.rule)] = PrivateMean(**settings)
                else:
                    continue
                with suppress(StrategyError):
                    yield Private(kind, epsilon, Strategy(*steps))


def best_by_budget[S](forms: Mapping[str, Sequence[Any]], ranked: Mapping[str, S]) -> dict[str, dict[float, S]]:
    """For each kind and ε, the first of the ranked. `forms` has each private strategy's kind and ε, by its label."""
    best: dict[str, dict[float, S]] = {}
    for label, standing in ranked.items():
        if label in forms:
            kind, epsilon = forms[label]
            best.setdefault(kind, {}).setdefault(epsilon, standing)
    return {kind: dict(sorted(best[kind].items())) for kind in CLIPS if kind in best}


def in_words(scores: Mapping[str, Mapping[float, float]], shown: Callable[[float], str]) -> list[str]:
    reached = {kind: [f"{shown(score)} at ε = {e:g}" for e, score in found.items()] for kind, found in scores.items()}
    return [f"{WHOM[kind]} It reaches {', '.join(found)}." for kind, found in reached.items()]
