"""The server's half of a private mean under SecAgg+, which shows it only a sum. `mods.py` is the sites' half."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace

from fedmeld.errors import RoundError, StrategyError
from fedmeld.flower import protocol
from fedmeld.flower.replies import Reply
from fedmeld.models.tensors import read_whole
from fedmeld.round.update import Update
from fedmeld.server.server import Server
from fedmeld.steps.privacy import PrivateMean


def order(server: Server | None) -> str | None:
    """The bound, and the places of the tensors that it covers. No strategy can tell beforehand that SecAgg+ is on."""
    if server is None or not isinstance(rule := server.strategy.rule, PrivateMean):
        return None
    return json.dumps({"clip": rule.clip, "trained": server.layout.trained.indices})


def as_updates(
    server: Server, means: list[Update], named: Sequence[tuple[str, Reply]], invited: Collection[str]
) -> list[Update]:
    """The mean of the sites' clipped deltas, once for each site, which adds up to their sum."""
    if not isinstance(rule := server.strategy.rule, PrivateMean):
        return means
    if rule.quantile:
        raise StrategyError("SecAgg+ hides which updates were clipped, so private_mean cannot follow a quantile.")
    if server.strategy.privacy.draws_in_secret:
        raise StrategyError("SecAgg+ tells the sites who else was drawn, so poisson cannot lower ε. Use uniform.")
    summed = [(name, reply) for name, reply in named if not reply.failed]
    claims = {(reply.notes.get(protocol.CLIPPED), reply.weight) for _, reply in summed if not reply.fault}
    if any(not isinstance(scale, float) or not scale > 0 for scale, _ in claims) or len(claims) > 1:
        raise StrategyError(
            "Under SecAgg+ only the sites can clip, and not all say that they did, with equal weights. "
            "In the ClientApp, use secaggplus_mod from fedmeld.flower.mods in place of Flower's."
        )
    names = [name for name, _ in summed]
    if len(means) != len(names) or not set(names) <= set(invited) or server.ineligible(names):
        raise RoundError("The secure sum holds an update that must be left out, and cannot be taken apart.")
    [(scale, _)], mean = claims, means[0].model
    assert isinstance(scale, float)
    delta = mean._replace(tensors=[read_whole(tensor) / scale for tensor in mean.tensors])
    return [replace(update, model=None, delta=delta) for update in means]
