"""The runs that a grid asks for."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from fedmeld import __version__
from fedmeld.comparison.budgets import private_strategies
from fedmeld.comparison.grid import MOST_CELLS, Grid
from fedmeld.data.source import Source
from fedmeld.errors import InvalidValueError
from fedmeld.simulation.attacks import Attack
from fedmeld.simulation.federation import DEFAULT_CLIENTS
from fedmeld.simulation.identity import identities, identity
from fedmeld.simulation.partitions import Partition
from fedmeld.simulation.setup import Experiment, Setup
from fedmeld.simulation.simulation import needs_server_rows
from fedmeld.specs.text import one
from fedmeld.strategy import Strategy

STRATEGIES = ("mean", "median", "trimmed_mean", "multi_krum", "geometric_median", "centered_clipping", "robust")
FEW_SITES_STRATEGIES = ("mean", "median", "clip, mean", "clip, attention, mean", "few_sites")
ATTACKS = ("gaussian", "ipm(tau=10)", "sign_flip", "searched_alie", "undo", "label_flip")
FEW_SITES = 5

CLEAN = "none"
ALONE, POOLED = "each site alone", "all data pooled"


class Cell(NamedTuple):
    """One run. `strategy` is a label, or one of the two baselines."""

    partition: str
    attackers: int
    strategy: str
    lr: float
    attack: str
    seed: int
    setup: Setup
    """Without its data, which all cells share."""
    key: str

    def place(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._fields[:6]}


def with_f(strategy: Strategy, f: float) -> Strategy:
    """The strategy with f wherever it was left unset. A filter follows its rule's, if that was set."""

    def unset(step: Any) -> bool:
        return hasattr(step, "f") and (step.f is None or "f" not in step.model_fields_set)

    if hasattr(strategy.rule, "f") and not unset(strategy.rule):
        return strategy
    return Strategy(*(step.model_copy(update={"f": f}) if unset(step) else step for step in strategy.steps))


def cells_of(grid: Grid, source: Source) -> list[Cell]:
    clients = grid.clients or len(source.site_names) or DEFAULT_CLIENTS
    given = grid.strategies or (
        ["mean"] if grid.epsilon else FEW_SITES_STRATEGIES if clients <= FEW_SITES else STRATEGIES
    )
    strategies = _labelled(given, Strategy.of) | {
        text: form.strategy for text, form in private_strategies(grid).items()
    }
    named = ATTACKS if grid.attacks is None and not grid.epsilon else grid.attacks or ()
    attacks = _labelled([item for item in named if item not in (None, CLEAN)], partial(one, kind=Attack))
    skews = grid.partitions or (["sites"] if source.site_names else ["iid", "dirichlet(0.5)"])
    partitions = _labelled(skews, partial(one, kind=Partition))
    counts = sorted(set(grid.attackers or [max(clients // 5, 1)])) if attacks else [0]
    if counts[-1] >= clients:
        raise InvalidValueError(f"There are {clients} clients, and at least one must be honest.")
    axes: list[Sequence[Any]] = [list(partitions), counts, list(strategies), sorted(set(grid.lr)), [CLEAN, *attacks]]
    seeds = list(dict.fromkeys(grid.seeds))
    if (size := len(seeds) * len(list(product(*axes[:4]))) * len(axes[4])) > MOST_CELLS:
        raise InvalidValueError(f"The grid has {size:,} runs, and the limit is {MOST_CELLS:,}.")

    shared: dict[str, Any] = {name: getattr(grid, name) for name in (*Experiment.model_fields, "validation_share")}
    shared |= {"data": None, "test": None, "eval_every": grid.eval_every or max(grid.rounds // 20, 1)}
    if grid.server_rows is None and any(map(needs_server_rows, strategies.values())):
        shared["server_rows"] = min(
            max(len(source.labels) // 15, 1), 500
        )  # for all, so that all train on the same rows
    # What the user left unset must not override a torch optimiser's own settings.
    unset = {"lr", "momentum", "weight_decay"} - grid.model_fields_set if callable(grid.optimizer) else set()
    shared = {name: value for name, value in shared.items() if name != "lr" and name not in unset}
    common = identities(Setup(**shared)) | {"data": identity(source), "version": __version__}
    digests = {id(item): identity(item) for item in (*partitions.values(), *attacks.values())}

    def cell(partition: str, count: int, label: str, lr: float, attack: str, seed: int) -> Cell:
        strategy = strategies.get(label, Strategy())
        if count:
            sampled = (grid.sample or strategy.sampler) and 2 * count < clients
            strategy = with_f(strategy, count / clients if sampled else count)
        own = {"partition": partitions[partition], "attack": attacks.get(attack), "strategy": strategy}
        own |= {"attackers": None if attack == CLEAN else count, "seed": seed} | ({} if "lr" in unset else {"lr": lr})
        meant = {name: digests.get(id(value)) or identity(value) for name, value in own.items()}
        meant |= {} if label in strategies else {"strategy": label} | ({"partition": None} if label == POOLED else {})
        key = hashlib.blake2b(json.dumps(common | meant, sort_keys=True).encode(), digest_size=12).hexdigest()
        return Cell(partition, count, label, lr, attack, seed, Setup(**shared | own), key)

    baselines = product(partitions, [0], (POOLED, ALONE), axes[3], [CLEAN], seeds)
    return [cell(*place) for place in (*baselines, *product(*axes, seeds))]


def _labelled(items: Iterable[Any], parse: Callable[[Any], Any]) -> dict[str, Any]:
    """Each different item under a different label: the user's own words, or its text."""
    found: dict[str, Any] = {}
    for given in items:
        item, label = parse(given), " ".join(str(given).split())
        while found.get(label, item) != item:
            label += "′"
        if item not in found.values():
            found[label] = item
    return found
