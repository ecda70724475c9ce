"""Flower's nodes as a server's clients: who is asked in a round, what each is told, and who has replied."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from fedmeld.errors import BudgetError, RoundError, StrategyError
from fedmeld.flower.names import Names
from fedmeld.flower.replies import Reply
from fedmeld.round.instructions import Instructions
from fedmeld.server.server import Server
from fedmeld.steps.base import Step
from fedmeld.steps.clients import FedProx
from fedmeld.strategy import Strategy


class Nodes:
    def __init__(self) -> None:
        self.names = Names()
        self.controls_stale = False
        """Whether a control in SCAFFOLD's mean may belong to a client that is gone, or back under another id."""
        self.begin_round()

    def begin_round(self, connected: Collection[str] | None = None) -> None:
        self.connected = connected
        self.asked: Collection[str] | None = None
        """The nodes whose replies count. None if the round was never configured."""
        self.secret = False
        """Whether the server's own draw must stay secret, or must be released though it is empty."""

    def select(self, server: Server, connected: Collection[str], size: int) -> list[str]:
        """The nodes to train. `size` holds unless the strategy's sampler has a size of its own."""
        strategy = server.strategy
        self.names.expect(strategy)
        nodes = {name: node for node, name in self.names.of(connected).items()}
        sized = strategy.sampler is None or takes_all(strategy.sampler)
        try:
            chosen = [nodes[name] for name in server.select(nodes, size if sized else None)]
        except RoundError as error:
            if isinstance(error, BudgetError) or self.names.heard(connected):
                raise
            return sorted(connected)  # the strategy's names match none so far, so let everyone give theirs
        self.asked, self.secret = (
            chosen,
            strategy.privacy.draws_in_secret or (strategy.privacy.fixed_size and not chosen),
        )
        return chosen

    def sending(self, nodes: Collection[str], connected: Callable[[], Iterable[Any]]) -> None:
        """These nodes are really asked to train."""
        if self.connected is None and nodes:  # a subclass chose them itself
            self.connected = list(map(str, connected()))
        if self.asked or not self.secret:  # else the one node is a decoy
            self.secret &= set(nodes) == set(self.asked or ())
            self.asked = nodes

    def instructions(
        self, server: Server | None, strategy: Strategy, nodes: Sequence[str], training: bool
    ) -> list[bytes] | None:
        """What each node needs beside the model, if anything. FedProx travels in Flower's own way."""
        steps = strategy.algorithms
        spares = training and server is not None and bool(server.layout.roles.frozen)
        if not spares and not any(type(step) is not FedProx if training else step.personalises for step in steps):
            return None
        if server is None:
            raise lacks_base(steps[0])
        names = self.names.of(nodes)
        told = [server.instructions(names[node]) for node in nodes]
        return _as_bytes(told if training else [replace(one, arrays={}) for one in told])

    def named(self, replies: Sequence[Reply], strategy: Strategy, just_loaded: bool) -> list[tuple[str, Reply]]:
        """The replies under their clients' names. A failure that gives no id stands for an invited, silent node."""
        _give_ids(replies, configured=self.asked is not None)
        nodes = [reply.node for reply in replies if reply.node and not reply.failed]
        self.names.expect(strategy)
        if self.connected is not None and (just_loaded or not self.names.heard(nodes)):
            self.controls_stale |= self.names.release({*self.connected, *nodes})
        self.names.learn(replies, self.connected or (), labels=not self.secret)
        names = self.names.of(reply.node for reply in replies if reply.node)
        return [(names[reply.node], reply) for reply in replies if reply.node]

    def silent(self, answered: Collection[str], replies: Sequence[Reply]) -> dict[str, str]:
        """The clients who were asked and did not answer, with what is known of why."""
        unsigned = next((reply.fault for reply in replies if reply.node is None), None)
        reason = (
            f"it sent no result; of one such client Flower says that {unsigned}" if unsigned else "it did not reply"
        )
        return dict.fromkeys(sorted(set(self.names.of(self.asked or ()).values()).difference(answered)), reason)

    def invited(self, answered: Collection[str], fixed_size: bool) -> set[str]:
        """Everyone who counts in the round. Unless its size is fixed, a subclass may add results that it kept."""
        asked = set(self.names.of(self.asked or ()).values())
        return asked if fixed_size and self.asked is not None else asked.union(answered)


def lacks_base(step: Step) -> StrategyError:
    return StrategyError(
        f"{step.name} needs the global model that the clients started from. "
        "Give initial parameters, or configure the round before you aggregate it."
    )


def _give_ids(replies: Sequence[Reply], configured: bool) -> None:
    """Mocks often have no id, or all the same. In a real round only a failure lacks one, and stays so."""
    seen = set[str]()
    for place, reply in enumerate(replies):
        if not configured or not (reply.node or reply.failed):
            number = str(place).zfill(len(str(len(replies) - 1)))  # sorted by name, they keep their order
            reply.node = f"{reply.node}#{number}" if reply.node in seen else reply.node or number
            seen.add(reply.node)


def takes_all(sampler: Step) -> bool:
    """Whether its size is the share 1.0, which leaves the size of a round to Flower's arguments."""
    size = getattr(sampler, "size", None)
    return isinstance(size, float) and size == 1


def _as_bytes(instructions: Sequence[Instructions]) -> list[bytes]:
    """A control is as large as the model and most clients are told the same, so equal ones share their bytes."""
    keys = [tuple(a.tobytes() if a.size < 64 else id(a) for a in told.arrays.values()) for told in instructions]
    distinct = {key: bytes(told) for key, told in dict(zip(keys, instructions, strict=True)).items()}
    return [distinct[key] for key in keys]
