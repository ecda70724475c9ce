"""`fedmeld privacy`."""

import math
from typing import Annotated

import typer

from fedmeld.cli.console import AsJson, print_json, say
from fedmeld.errors import InvalidValueError


def privacy(
    rounds: Annotated[int, typer.Option(min=1, max=10**7, help="How many rounds are released.")],
    epsilon: Annotated[float | None, typer.Option(help="A budget, to find the noise for.")] = None,
    noise_multiplier: Annotated[
        float | None, typer.Option("--noise-multiplier", "--noise", help="A noise multiplier, to find the ε for.")
    ] = None,
    delta: Annotated[float, typer.Option()] = 1e-5,
    rate: Annotated[float, typer.Option(help="The rate of the server's own poisson sampler.")] = 1.0,
    as_json: AsJson = False,
) -> None:
    """Find the noise for a privacy budget, or the budget that a noise spends."""
    from fedmeld.privacy import accounting
    from fedmeld.steps.privacy import PrivateMean
    from fedmeld.steps.sampling import Poisson

    if (epsilon is None) == (noise_multiplier is None):
        raise InvalidValueError("Give either --epsilon or --noise-multiplier.")
    planned = None if epsilon is None else rounds
    step = PrivateMean(clip=1, noise_multiplier=noise_multiplier, epsilon=epsilon, delta=delta, rounds=planned)
    noise = step.privacy(Poisson(rate=rate).rate).multiplier
    spent = accounting.epsilon({(noise, rate): rounds}, delta)
    if as_json:
        finite = spent if math.isfinite(spent) else None
        print_json({"epsilon": finite, "delta": delta, "noise_multiplier": noise, "rounds": rounds, "rate": rate})
    else:
        sampling = f" at Poisson rate {rate:g}" if rate < 1 else ""
        say(f"A noise multiplier of {noise:.5g} for {rounds} rounds{sampling} spends ε = {spent:.5g} at δ = {delta:g}.")
