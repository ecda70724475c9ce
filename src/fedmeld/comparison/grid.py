"""The settings of a comparison: those of a run, with several values along some axes."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from fedmeld.simulation.setup import Experiment
from fedmeld.specs.base import Count, Positive, setting


def _several(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _numbers(value: Any) -> Any:
    return value.strip("[], ").replace(",", " ").split() if isinstance(value, str) else _several(value)


def _seeds(value: Any) -> Any:
    count = int(value) if isinstance(value, int) or (isinstance(value, str) and value.isdecimal()) else None
    return _numbers(value) if count is None else list(range(min(count, MOST_CELLS + 1)))


MOST_CELLS = 100_000

Axis = Annotated[tuple[Any, ...], BeforeValidator(_several), Field(min_length=1)]
Whole = Annotated[int, Field(ge=0)]


class Grid(Experiment):
    name = "compare"

    strategies: Axis | None = setting(None, "A strategy to compare; repeat for each. By default a range of rules.")
    attacks: Annotated[tuple[Any, ...], BeforeValidator(_several)] | None = setting(
        None, "An attack; repeat for each, or give none. By default six kinds."
    )
    attackers: Annotated[tuple[Count, ...], BeforeValidator(_numbers), Field(min_length=1)] | None = setting(
        None, "Numbers of attackers, such as 2,4. By default a fifth of the clients."
    )
    partitions: Axis | None = setting(
        None, "A skew; repeat for each. By default the data's own sites, or iid and 'dirichlet(0.5)'."
    )
    seeds: Annotated[tuple[Whole, ...], BeforeValidator(_seeds), Field(min_length=1)] = setting(
        (0, 1, 2), "How many seeds, or a list such as 0,1,7."
    )
    lr: Annotated[tuple[Positive, ...], BeforeValidator(_numbers), Field(min_length=1)] = setting(  # type: ignore[assignment]
        (0.1,), "The clients' rate, or several such as 0.03,0.1 to tune for each strategy."
    )
    epsilon: Annotated[tuple[Positive, ...], BeforeValidator(_numbers)] = setting(
        (), "Privacy budgets, such as 1,3,8. Each strategy is also run with each kind of privacy at each."
    )
    rounds: Count = setting(30, "Rounds in each run.")
    target: float | None = setting(
        None, "The value to count rounds to. By default 95% of the best gain without attack."
    )
    validation_share: Annotated[float, Field(gt=0, lt=1)] = setting(0.15, "The training rows held out to choose on.")
