"""One simulated run, a round at a time."""

import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fedmeld.client.loop import Clients
from fedmeld.errors import InvalidValueError, RoundError, StrategyError, listing
from fedmeld.models.containers import Model
from fedmeld.models.naming import layers_of
from fedmeld.models.tensors import Array
from fedmeld.round.update import Update
from fedmeld.server.server import Server
from fedmeld.simulation import backdoors  # noqa: F401  (registers them)
from fedmeld.simulation.attacks import Attack, View
from fedmeld.simulation.clients import SimulatedClients
from fedmeld.simulation.evaluation import Evaluator, Scores
from fedmeld.simulation.federation import Federation, Shards, federate
from fedmeld.simulation.models.base import LayoutOf
from fedmeld.simulation.models.choice import simulated_model
from fedmeld.simulation.setup import Setup
from fedmeld.specs.text import one
from fedmeld.steps.base import State
from fedmeld.steps.clients import ClientAlgorithm, Trained
from fedmeld.steps.dp_sgd import DPSGD
from fedmeld.steps.privacy import PrivateMean
from fedmeld.steps.sampling import Uniform
from fedmeld.strategy import Strategy

MOST_EVALUATED = 1000
"""Of more clients than this, a fixed sample is evaluated one by one."""

# Each kind of draw has a stream of its own, so that one setting does not shift another's draws.
_ATTACKERS, _CONDUCT, _BATCHES, _PERSONAL, _TRUSTED = range(2, 7)
_ALL_ATTACKERS = -1  # in place of a client, for the state that the attackers share


class _Reply(NamedTuple):
    block: Clients
    trained: Trained
    row: int


class Replies(NamedTuple):
    updates: list[Update]
    states: dict[int, State]
    """The clients' new states, which count once the server has finished the round."""
    healthy: bool
    """Whether any honest client's model was finite."""


def strategy_for(setup: Setup) -> Strategy:
    strategy = Strategy.of(setup.strategy)
    if setup.sample is not None and strategy.sampler:
        raise StrategyError(f"The strategy samples with {strategy.sampler.name}, so leave out `sample`.")
    if getattr(strategy.rule, "insecure_noise_seed", 0) is None:
        strategy = strategy.with_settings(PrivateMean, insecure_noise_seed=setup.seed)
    if any(isinstance(s, DPSGD) and s.finds_noise and not (s.steps or s.rounds) for s in strategy.algorithms):
        strategy = strategy.with_settings(DPSGD, rounds=setup.rounds)
    return strategy if setup.sample is None else Strategy(Uniform(size=setup.sample), strategy)


def needs_server_rows(strategy: Strategy) -> bool:
    return any(step.needs_callable for step in strategy.steps)


class Simulation:
    """Its draws depend only on the seed, the round and the client, so any round can be taken up again."""

    server: Server

    def __init__(self, setup: Setup, data: Federation | None = None) -> None:
        self.setup, self.strategy = setup, strategy_for(setup)
        self.attack = None if setup.attack in (None, "none") else one(setup.attack, Attack)
        self.data = data or federate(setup, needs_server_rows(self.strategy))
        self.places = {name: place for place, name in enumerate(self.data.names)}
        self.attackers = self._attackers()
        if (setup.attack_until or setup.attack_from) < setup.attack_from:
            raise InvalidValueError(f"attack_until={setup.attack_until} is before attack_from={setup.attack_from}.")
        self.keeps_state = bool(self.strategy.algorithms or (self.attack and self.attack.looks_back))
        self._build(self.strategy.layout)

    def attacking(self) -> bool:
        """Whether the attack is on in the next round."""
        return self.setup.attack_from <= self.server.round + 1 <= (self.setup.attack_until or math.inf)

    def _build(self, layout_of: LayoutOf) -> None:
        self.model = simulated_model(self.setup, self.data, layout_of)
        self.evaluator = Evaluator(self.setup, self.data, self.model, self.attack)
        self.clients = SimulatedClients(self.setup, self.data, self.model, self.strategy.algorithms)
        if self.attack:
            self.clients.poison(self.attack, sorted(self.attackers))

    def resume(self, server: Server) -> None:
        """A stored run keeps its tensors' roles, which its clients' vectors follow."""
        self.server = server
        if server.layout.roles != self.model.layout.roles:
            self._build(lambda _: server.layout)

    def callables(self) -> dict[str, Any]:
        """For the server, which holds a few rows of its own."""
        rows = self.data.server

        def validate(model: Model) -> float:
            return self.evaluator.merit(self.model.vector(model), rows)

        def trusted_update(model: Model) -> Model:
            seed = self.setup.seed, _TRUSTED, self.server.round
            return self.model.given(self.clients.train_on(rows, self.model.vector(model), seed))

        return {f.__name__: f for f in (validate, trusted_update) if self.strategy.needs(f.__name__)}

    def new_server(self, **keywords: Any) -> Server:
        keywords |= {"population": len(self.data.names), "seed": self.setup.seed}
        return Server(self.model.initial, self.strategy, **self.callables(), **keywords)

    def replies(self) -> Replies:
        """What the invited clients send in the next round."""
        setup, server, names = self.setup, self.server, self.data.names
        rng = np.random.default_rng([setup.seed, _CONDUCT, server.round])
        invited = [self.places[name] for name in server.select(names)]
        silent, slow, efforts = rng.random((3, len(invited)))
        present = [client for client, draw in zip(invited, silent, strict=True) if draw >= setup.dropouts]
        model, replies = self.model.vector(server.model), dict[int, _Reply]()
        self.clients.use_poison(self.attacking())

        def told(client: int) -> State:
            return server.instructions(names[client]).arrays if self.strategy.algorithms else {}

        for members, block, trained in self.clients.in_blocks(
            lambda members, block: (members, block, block.run()),
            present,
            model,
            server.round,
            (setup.seed, _BATCHES, server.round),
            told,
            {k: 1 - effort for k, draw, effort in zip(invited, slow, efforts, strict=True) if draw < setup.stragglers},
        ):
            replies |= {client: _Reply(block, trained, row) for row, client in enumerate(members)}

        def updates() -> list[Update]:
            return [
                block.update(trained, row, names[client], len(self.data.train.of(client)), block.packing.sent)
                for client, (block, trained, row) in replies.items()
            ]

        def retrain(extra: ClientAlgorithm) -> Array:
            def work(members: list[int], block: Clients) -> dict[int, Array]:
                return dict(zip(members, block.train(block.start, [*block.algorithms, extra]).w, strict=True))

            own, seed = sorted(self.attackers.intersection(present)), (setup.seed, _BATCHES, server.round)
            trained = ChainMap(*self.clients.in_blocks(work, own, model, server.round, seed, told))
            deltas: Array = (np.stack([trained[client] for client in own]) - model)[:, self.model.packing.shared]
            return deltas

        vectors = {client: reply.trained.w[reply.row] for client, reply in sorted(replies.items())}
        honest = [vector for client, vector in vectors.items() if client not in self.attackers]
        if self.attack and self.attacking() and honest and len(honest) < len(vectors):
            own = [vectors[k] for k in vectors if k in self.attackers]
            self._attack(self.attack, model, honest, own, updates, retrain, rng)
        states = {client: state for client, reply in replies.items() if (state := reply.block.states[reply.row])}
        if self.attack and self.attack.looks_back:
            states[_ALL_ATTACKERS] = {"model": model[self.model.packing.shared]}
        return Replies(updates(), states, not honest or any(np.isfinite(vector).all() for vector in honest))

    def _attack(
        self,
        attack: Attack,
        model: Array,
        honest: Sequence[Array],
        own: Sequence[Array],
        updates: Callable[[], list[Update]],
        retrain: Callable[[ClientAlgorithm], Array],
        rng: np.random.Generator,
    ) -> None:
        """Overwrite the attackers' vectors."""
        shared = self.model.packing.shared

        def send(deltas: Array) -> None:
            if np.shape(deltas) not in (view.own.shape, view.own.shape[1:], (1, view.own.shape[1])):
                raise InvalidValueError(f"{attack.name} must forge shape {view.own.shape}, not {np.shape(deltas)}.")
            for vector, delta in zip(own, np.broadcast_to(deltas, view.own.shape), strict=True):
                vector[shared] = model[shared] + delta

        def probe(deltas: Array) -> Array:
            send(deltas)
            with suppress(RoundError):
                return self.model.vector(self.server.preview(updates()))[shared] - model[shared]
            return np.zeros_like(model[shared])

        deltas = np.stack([w[shared] for w in (*honest, *own)])
        deltas -= model[shared]
        view = View(
            deltas[: len(honest)], deltas[len(honest) :], rng, probe, model[shared], *self._start, retrain=retrain
        )
        if attack.looks_back:
            view.last_move = view.model - self.clients.states.get(_ALL_ATTACKERS, {}).get("model", view.model)
        send(attack.forge(view))

    @cached_property
    def _start(self) -> tuple[Array, list[slice]]:
        """The trained part of the first model, and where its layers lie."""
        packing = self.model.packing
        trained = [k for k, place in sorted(packing.places.items()) if place.stop <= packing.shared.stop]
        places = [packing.places[k] for k in trained]
        layers = layers_of([packing.names[k] for k in trained]).values()
        spans = [slice(places[layer[0]].start, places[layer[-1]].stop) for layer in layers]
        return self.model.vector(self.model.initial)[packing.shared], spans

    def evaluation(self) -> dict[str, Scores]:
        """The global model's scores on the test rows, and on the validation rows if there are any."""
        model = self.model.vector(self.server.model)
        held = {"evaluation": self.data.test, "validation": self.data.validation}
        held = {key: shards for key, shards in held.items() if len(shards.rows)}
        scores = {key: self.evaluator.scores(model, shards, self.evaluated_clients) for key, shards in held.items()}
        if any(algorithm.personalises for algorithm in self.strategy.algorithms):
            for key, personal in self.personal_scores(Clients.personal_models, model, held).items():
                scores[key] |= personal
        return scores

    def personal_scores(
        self, models: Callable[[Clients], Array], model: Array, held: dict[str, Shards]
    ) -> dict[str, Scores]:
        """Of the models that each block makes for itself, on its clients' own rows."""

        def look(members: list[int], block: Clients) -> list[tuple[str, Any, Array]]:
            return [
                (key, self.evaluator.look(w, rows), rows)
                for client, w in zip(members, models(block), strict=True)
                for key, shards in held.items()
                if len(rows := shards.of(client))
            ]

        seed, round = (self.setup.seed, _PERSONAL, self.server.round), self.server.round
        found = [
            item for items in self.clients.in_blocks(look, self.evaluated_clients, model, round, seed) for item in items
        ]
        by_key = {key: [item[1:] for item in found if item[0] == key] for key in held}
        return {
            key: self.evaluator.personal_scores(*zip(*pairs, strict=True)) for key, pairs in by_key.items() if pairs
        }

    @cached_property
    def evaluated_clients(self) -> list[int]:
        honest = np.setdiff1d(np.arange(len(self.data.names)), list(self.attackers))
        return sorted(np.random.default_rng(0).permutation(honest)[:MOST_EVALUATED].tolist())

    def _attackers(self) -> frozenset[int]:
        given, clients = self.setup.attackers, len(self.data.names)
        if not self.attack:
            if given:
                raise InvalidValueError("Attackers need an attack, such as 'sign_flip'.")
            return frozenset()
        if isinstance(given, tuple):
            if unknown := [name for name in given if name not in self.places]:
                raise InvalidValueError(
                    f"No client is called {listing(unknown)}. There are {listing(self.places, 12)}."
                )
            chosen = [self.places[name] for name in given]
        else:
            count = max(clients // 5, 1) if given is None else given
            chosen = np.random.default_rng([self.setup.seed, _ATTACKERS]).permutation(clients)[:count].tolist()
        if len(set(chosen)) >= clients:
            raise InvalidValueError(f"There are {clients} clients, and at least one must be honest.")
        return frozenset(chosen)

    def likely_cause(self) -> str:
        """Of a run that diverged."""
        setup, strategy, optimizer = self.setup, self.strategy, self.strategy.optimizer
        largest = float(np.abs(self.data.features[self.data.train.rows[:1000]]).max())
        if self.attackers and type(self.attack).forge is not Attack.forge:  # type: ignore[union-attr]
            return f"the attack {self.attack}, which {strategy.rule.name} did not withstand"
        if isinstance(strategy.rule, PrivateMean):
            return "the privacy noise. More clients a round, or a lower clip, would lessen it"
        if largest > 100:
            return f"features as large as {largest:.3g}. Scale them, or lower lr={setup.lr:g}"
        return f"too high a rate. Lower lr={setup.lr:g}" + (f", or that of {optimizer}" if optimizer else "")
