"""What Gaussian noise buys in (ε, δ), by dp-accounting's privacy loss distributions."""

import math
from collections.abc import Mapping
from functools import lru_cache
from numbers import Real
from typing import Any

from fedmeld.errors import FedmeldError, InvalidValueError

Ledger = Mapping[tuple[float, float], int]
"""How many releases were made with each noise multiplier and Poisson rate (1 for no sampling)."""

_MOST_NOISE = 1e8  # more is counted as this much, so that its square cannot overflow


def load_library() -> Any:
    try:
        import dp_accounting
    except ImportError as error:
        raise FedmeldError("Privacy accounting needs dp-accounting: pip install 'dp-accounting==0.6.*'") from error
    return dp_accounting


def _check_delta(delta: float) -> None:
    if not isinstance(delta, Real) or not 0 < float(delta) < 1:
        raise InvalidValueError(f"delta must lie between 0 and 1, not {delta!r}.")


def epsilon(ledger: Ledger, delta: float) -> float:
    """The ε that these releases spend together, for one client's whole contribution against a zero one."""
    _check_delta(delta)
    releases = ((min(noise, _MOST_NOISE), rate, count) for (noise, rate), count in ledger.items() if count)
    return _epsilon(tuple(sorted(releases)), delta)


@lru_cache(maxsize=256)
def _epsilon(releases: tuple[tuple[float, float, int], ...], delta: float) -> float:
    if not releases:
        return 0.0
    # The grid of privacy losses grows with the loss. A coarser one still rounds against us.
    loss = sum(max(count * rate, 1) / noise**2 if noise**2 else math.inf for noise, rate, count in releases)
    if loss > 1e6:
        return math.inf
    library = load_library()
    grid = 1e-4 * max(1.0, sum(max(count * rate**2, 1) / noise**2 for noise, rate, count in releases) / 10)
    accountant = library.pld.PLDAccountant(value_discretization_interval=grid)
    for noise, rate, count in releases:
        event = library.GaussianDpEvent(noise)
        accountant.compose(library.PoissonSampledDpEvent(rate, event) if rate < 1 else event, count)
    return float(accountant.get_epsilon(delta))


@lru_cache(maxsize=64)
def noise_multiplier(budget: float, delta: float, rounds: int, rate: float = 1.0) -> float:
    """The least multiplier, to a thousandth of itself, with which that many rounds stay within ε."""

    def excess(noise: float) -> float:
        return math.log(min(max(epsilon({(noise, rate): rounds}, delta), 1e-12), 1e12) / budget)

    _check_delta(delta)
    low = high = max(rate * math.sqrt(2 * rounds * math.log(1 / delta)) / budget, 1.0)
    while excess(high) > 0:
        low, high = high, 2 * high
        if high > 1e7:
            raise InvalidValueError(f"No noise reaches ε = {budget:g} at δ = {delta:g}; the budget is too small.")
    while excess(low) <= 0:
        low, high = low / 1.5, low
    while high > 1.001 * low:
        # log ε is nearly linear in log noise. Stepping just past the estimate closes in from both sides.
        guess = low * (high / low) ** (excess(low) / (excess(low) - excess(high)))
        guess = min(max(guess, 1.0009 * low), high / 1.0009)
        low, high = (guess, high) if excess(guess) > 0 else (low, guess)
    return high
