"""The simulated clients: who holds which rows and state, and training them in blocks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedmeld.client import ledger
from fedmeld.client.loop import Clients
from fedmeld.client.private import Holder, Private
from fedmeld.errors import ModelError, StrategyError
from fedmeld.models.containers import flatten
from fedmeld.models.tensors import Array
from fedmeld.privacy import accounting
from fedmeld.round.update import Update
from fedmeld.simulation.attacks import Attack
from fedmeld.simulation.federation import Federation
from fedmeld.simulation.feed import Rows, Shard
from fedmeld.simulation.models.base import SimulatedModel
from fedmeld.simulation.setup import Setup
from fedmeld.steps.base import State
from fedmeld.steps.clients import ClientAlgorithm, FedNova, Trained
from fedmeld.steps.dp_sgd import DPSGD
from fedmeld.steps.personal import Personal


class SimulatedClients:
    def __init__(
        self, setup: Setup, data: Federation, network: SimulatedModel, algorithms: Sequence[ClientAlgorithm]
    ) -> None:
        self.setup, self.data, self.model, self.algorithms = setup, data, network, algorithms
        self.features, self.labels = network.features, data.labels
        self.poisoned = self.features, self.labels
        self.states: dict[int, State] = {}
        """Only for the clients that hold any."""
        if setup.train:  # nothing says that the user's function is safe on threads
            network.block_size, network.threaded = 1, False
        if any(isinstance(step, DPSGD) for step in algorithms):
            accounting.load_library()  # now, not after the last round
        for algorithm in algorithms if setup.train else ():
            if not isinstance(algorithm, Personal | FedNova):
                raise StrategyError(f"{algorithm.name} changes the local loop, so it cannot be used with train=.")

    def poison(self, attack: Attack, attackers: Sequence[int]) -> None:
        if attackers and (type(attack).poison, type(attack).poison_by_owner) != (Attack.poison, Attack.poison_by_owner):
            rows = np.concatenate([self.data.train.of(client) for client in attackers])
            owners = np.repeat(np.arange(len(attackers)), [len(self.data.train.of(client)) for client in attackers])
            features, labels = attack.poison_by_owner(self.features[rows], self.labels[rows], self.data, owners)
            self.poisoned = _with(self.features, rows, features), _with(self.labels, rows, labels)

    def use_poison(self, active: bool) -> None:
        self.features, self.labels = self.poisoned if active else (self.model.features, self.data.labels)

    def in_blocks[Result](
        self,
        work: Callable[[list[int], Clients], Result],
        clients: Sequence[int],
        model: Array,
        round: int,
        seed: Sequence[int],
        told: Callable[[int], State] = lambda _: {},
        efforts: dict[int, float] | None = None,
    ) -> list[Result]:
        """Do the work on each block. It gets copies of the clients' states."""

        def job(members: list[int]) -> Result:
            shards, shares = list(map(self.data.train.of, members)), [(efforts or {}).get(k, 1.0) for k in members]
            feed = Rows(
                self.features, self.labels, shards, [(*seed, k) for k in members], self.setup.batch_size, shares
            )
            states = [dict(self.states.get(client, ())) for client in members]
            return work(members, self._block(feed, self.algorithms, model, round, states, list(map(told, members))))

        # Clients of like size finish together, and the longest jobs go first.
        ranked = sorted(clients, key=lambda client: -len(self.data.train.of(client)))
        # Large blocks spare calls, and several keep threads busy. Their number must not depend on the threads.
        most = self.model.block_size
        size = min(max(-(-len(ranked) // 4), most // 5, self.model.least_block), most)
        results: list[Result] = []
        self.model.each(job, [ranked[at : at + size] for at in range(0, len(ranked), size)], results.append)
        return results

    def train_on(self, rows: Array, model: Array, seed: Sequence[int], **changes: Any) -> Array:
        """A model after plain training on rows that no attacker has touched."""
        feed = Rows(self.model.features, self.data.labels, [rows], [seed], self.setup.batch_size, [1.0])
        block = self._block(feed, (), model, 0, [{}], [{}])
        trained: Array = block.train(block.start, **changes).w[0]
        return trained

    def _block(
        self,
        feed: Rows,
        algorithms: Sequence[ClientAlgorithm],
        model: Array,
        round: int,
        states: Sequence[State],
        told: Sequence[State],
    ) -> Clients:
        rest = self.setup, algorithms, model, round, states, told
        if self.setup.train:
            return _OwnTraining(self.model, feed, *rest)
        if demands := [step for step in algorithms if isinstance(step, DPSGD)]:
            records = [Shard(feed.features, feed.labels, rows, self.setup.batch_size) for rows in feed.shards]
            private = _Simulated(
                self.model.clipper(), demands, list(map(Holder, records, feed.rngs, states, feed.efforts))
            )
            return Clients(private, private, *rest)
        return Clients(self.model.learner(), feed, *rest)

    def would_be_cost(self) -> dict[str, float]:
        """What `dp_sgd` would have cost the worst-off client, had its noise not come from the run's seed."""
        for step in self.algorithms:
            if isinstance(step, DPSGD):
                spent = (accounting.epsilon(ledger.read(state), step.delta) for state in self.states.values())
                return {"would_be_record_epsilon": max(spent, default=0.0), "would_be_record_delta": step.delta}
        return {}


def _with(array: Array, rows: Array, values: Array) -> Array:
    if not np.array_equal(array[rows], values):
        array = array.copy()
        array[rows] = values
    return array


class _Simulated(Private):
    def normal(self, rng: np.random.Generator) -> Array:
        """By Box and Muller's method in float32, which is several times as quick. It need not hide anything."""
        radius, angle = both = rng.random((2, -(-self.packing.size // 2)), np.float32)
        radius, angle = np.sqrt(-2 * np.log(1 - radius)), angle * (2 * np.pi)
        np.cos(angle, out=both[0])
        np.sin(angle, out=both[1])
        both *= radius
        return both.ravel()[: self.packing.size]


class _OwnTraining(Clients):
    """A block of one, trained by the user's function."""

    learner: SimulatedModel
    feed: Rows
    plan: Setup

    def train(self, start: Array, algorithms: Sequence[ClientAlgorithm] = (), **changes: Any) -> Trained:
        assert self.plan.train is not None
        network, model = self.learner, self.learner.given(start[0])
        feed, rows = self.feed, self.feed.shards[0]
        with network.seeded(feed.seed()):
            result = self.plan.train(model, *network.given_data(feed.features[rows], feed.labels[rows]))
        update = result if isinstance(result, Update) else Update(model if result is None else result)
        try:
            w = self.packing.pack(self.packing.arrange(flatten(update.model), update.unchanged, start[0]))
        except ModelError as error:
            raise ModelError(f"train must return the trained model, or None if it trains in place: {error}.") from None
        steps = np.array([update.steps or 0.0])
        return Trained(w[None], steps, steps * (update.lr or 0.0), {}, held_by=[{}] * len(self.algorithms))
