"""The local loop. It runs every client algorithm, for simulated blocks of clients and for real devices."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from fedmeld.client.learner import Batch, Feed, Learner
from fedmeld.client.optimizers import BuiltIn, LocalOptimizer
from fedmeld.client.plan import Plan
from fedmeld.errors import StrategyError
from fedmeld.models.containers import Flat
from fedmeld.models.tensors import Array
from fedmeld.round.update import Update
from fedmeld.steps.base import State
from fedmeld.steps.clients import Block, ClientAlgorithm, Gradient, Trained, Vectors

PERSONAL = "personal"

type Held = list[dict[str, Vectors]]
"""What each algorithm holds."""


def require_sgd(algorithms: Sequence[ClientAlgorithm], optimizer: LocalOptimizer) -> None:
    for algorithm in algorithms:
        if algorithm.counts_steps and not optimizer.is_sgd:
            raise StrategyError(
                f"{algorithm.name} must know how far a client's steps carry a gradient, so the local optimiser "
                "must be SGD, with one rate and momentum for all parameters. An adaptive one such as Adam is not."
            )


class Clients(Block):
    """A block of clients in one round."""

    def __init__(
        self,
        learner: Learner,
        feed: Feed,
        plan: Plan,
        algorithms: Sequence[ClientAlgorithm],
        model: Array,
        round: int,
        states: Sequence[State],
        told: Sequence[State],
    ) -> None:
        self.learner, self.feed, self.plan, self.algorithms = learner, feed, plan, algorithms
        self.round, self.states, self.told = round, states, told
        self.packing, self.shared, self.lost_state = learner.packing, learner.packing.shared, [False] * len(states)
        self.start = np.broadcast_to(model, (len(states), len(model)))
        if model[self.packing.local].size:
            self.start = self.start.copy()
            self.start[:, self.packing.local] = self.stacked(PERSONAL, self.start[:, self.packing.local])

    def run(self) -> Trained:
        """A round's training. The clients' states move on."""
        return self.finish(self.train(self.start, self.algorithms))

    def finish(self, trained: Trained) -> Trained:
        self.packing.round_off(trained.w)
        if trained.w[:, self.packing.local].size:
            self.store(PERSONAL, trained.w[:, self.packing.local])
        for algorithm, own in self._shares(trained):
            algorithm.keep(self, own)
        return trained

    def personal_models(self) -> Array:
        w = self.start
        for algorithm in self.algorithms:
            w = algorithm.personalise(self, w)
        return w

    def update(self, trained: Trained, row: int, name: str | None, weight: float, sent: Sequence[int]) -> Update:
        """A client's reply, with these tensors."""
        model = Flat(
            tuple(self.packing.names[index] for index in sent), [*self.packing.tensors(trained.w[row], sent)], None
        )
        metrics = None if trained.losses is None else {"train_loss": float(trained.losses[row])}
        steps, reach = float(trained.steps[row]), float(trained.reach[row])
        reports = (algorithm.report(self, own) for algorithm, own in self._shares(trained))
        extras = {key: float(each[row]) for report in reports for key, each in report.items()}
        return Update(model, weight, name, metrics, steps, reach / (steps or 1), self.lost_state[row], extras=extras)

    def _shares(self, trained: Trained) -> Iterator[tuple[ClientAlgorithm, Trained]]:
        for algorithm, held in zip(self.algorithms, trained.held_by, strict=True):
            yield algorithm, trained._replace(held=held)

    def train(self, start: Array, algorithms: Sequence[ClientAlgorithm] = (), **changes: Any) -> Trained:
        learner, plan = self.learner, self.plan.model_copy(update=changes) if changes else self.plan
        order, batches = self.feed.batches(plan)
        w = learner.place(start[order])
        held = mapped([step.hold(self) for step in algorithms], lambda array: learner.place(_in_order(array, order)))
        optimizer = self._optimizer(plan, w)
        require_sgd(algorithms, optimizer)
        steps, reach, losses, rows = np.zeros((4, len(order)))
        plain = optimizer.is_plain and not any(map(_steers, algorithms))
        scratch: Vectors = None if plain else learner.zeros_like(w)

        def note(batch: Batch, loss: Array | None) -> None:
            if loss is not None:
                losses[: len(loss)] += loss * batch.counts
                rows[: len(loss)] += batch.counts

        def on_batch(batch: Batch, point: Vectors) -> Vectors:
            note(batch, learner.gradient(point, batch, scratch[: len(point)]))
            return scratch[: len(point)]

        def on_another(clients: Array) -> Gradient:
            return partial(_fresh_gradient, learner, self.feed.another(clients))

        for batch in batches:
            active = len(batch.counts)
            if plain:
                note(batch, learner.step(w[:active], batch, plan.lr))
                optimizer.pace.advance(plan.lr)
            else:
                at: Gradient = partial(on_batch, batch)
                for algorithm in algorithms:
                    at = partial(algorithm.gradient, on_batch=at, on_another=partial(on_another, order[:active]))
                gradient = at(w[:active])
                correct(algorithms, gradient, w[:active], mapped(held, itemgetter(slice(active))))
                optimizer.step(w[:active], gradient)
            steps[:active], reach[:active] = optimizer.pace.steps, optimizer.pace.reach

        back = order.argsort()
        after = mapped(held, lambda array: _in_order(learner.fetch(array), back))
        mean_losses = (losses / rows)[back] if rows.all() else None
        return Trained(
            _in_order(learner.fetch(w), back), steps[back], reach[back], ChainMap(*after), mean_losses, after
        )

    def _optimizer(self, plan: Plan, w: Vectors) -> LocalOptimizer:
        if isinstance(plan.optimizer, str):
            return BuiltIn(plan, self.learner, w)
        from fedmeld.client.torch_learner import FromFactory

        return FromFactory(plan, self.learner, w)


def correct(algorithms: Sequence[ClientAlgorithm], gradient: Vectors, w: Vectors, held: Held) -> None:
    for algorithm, own in zip(algorithms, held, strict=True):
        algorithm.correct(gradient, w, own)


def mapped(held: Held, function: Callable[[Vectors], Vectors]) -> Held:
    return [{name: function(array) for name, array in own.items()} for own in held]


def _steers(algorithm: ClientAlgorithm) -> bool:
    kind = type(algorithm)
    return (kind.gradient, kind.correct) != (ClientAlgorithm.gradient, ClientAlgorithm.correct)


def _fresh_gradient(learner: Learner, batch: Batch, point: Vectors) -> Vectors:
    gradient = learner.zeros_like(point)
    learner.gradient(point + 0, batch, gradient)  # a copy, so that the model's statistics see each batch once
    return gradient


def _in_order(array: Array, order: Array) -> Array:
    return array if len(array) == 1 or (order[:-1] < order[1:]).all() else array[order]
