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
    blt: Annotated[bool, typer.Option("--blt", help="Correlate the noise over the rounds.")] = False,
    min_separation: Annotated[int, typer.Option(help="With --blt: the fewest rounds between a client's turns.")] = 1,
    max_participations: Annotated[int | None, typer.Option(help="With --blt: the most turns of a client.")] = None,
    as_json: AsJson = False,
) -> None:
    """Find the noise for a privacy budget, or the budget that a noise spends."""
    from fedmeld.privacy import accounting
    from fedmeld.privacy.correlated import Correlated
    from fedmeld.steps.privacy import PrivateMean
    from fedmeld.steps.sampling import Poisson
    from fedmeld.strategy import Strategy

    if (epsilon is None) == (noise_multiplier is None):
        raise InvalidValueError("Give either --epsilon or --noise-multiplier.")
    step = PrivateMean(
        clip=1, noise_multiplier=noise_multiplier, epsilon=epsilon, delta=delta,
        rounds=rounds if blt or epsilon is not None else None, noise="blt" if blt else "independent",
        min_separation=min_separation, max_participations=max_participations,
    )  # fmt: skip
    mechanism = step.privacy(Strategy(*[Poisson(rate=rate)] * (rate != 1), step).sampling_rate)
    noise = mechanism.multiplier
    spent = accounting.epsilon({(noise, rate): 1 if blt else rounds}, delta)
    found = {"epsilon": spent if math.isfinite(spent) else None, "delta": delta, "noise_multiplier": noise}
    found |= {"rounds": rounds, "rate": rate}
    sampling = f" at Poisson rate {rate:g}" if rate < 1 else ""
    text = f"A noise multiplier of {noise:.5g} for {rounds} rounds{sampling} spends ε = {spent:.5g} at δ = {delta:g}."
    if isinstance(mechanism, Correlated):
        _, separation, turns = mechanism.limits
        found |= {"min_separation": separation, "max_participations": turns, "gain": (gain := mechanism.gain())}
        text += (
            f" Each client may take part {turns} times, {separation} rounds apart."
            f" Independent noise at that ε would leave {gain:.3g} times the error in the model."
        )
    print_json(found) if as_json else say(text)
