"""What `MeldStrategy` is in both of Flower's interfaces."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fedmeld.checkpoints.keep import Keep
from fedmeld.errors import InvalidValueError, StrategyError, describe
from fedmeld.flower.blobs import Blobs
from fedmeld.flower.log import logger
from fedmeld.flower.nodes import takes_all
from fedmeld.flower.replies import Reply, loss_in, mean_metrics
from fedmeld.flower.run import Run
from fedmeld.models.containers import Model
from fedmeld.models.naming import Patterns, listed
from fedmeld.round.metrics import numeric
from fedmeld.server.server import Server
from fedmeld.steps.clients import FedProx
from fedmeld.strategy import Strategy, StrategyLike


class Adapter(ABC):
    """Runs any fedmeld strategy as a Flower strategy.

    Args:
        strategy: A `Strategy`, one step, or their text.
        checkpoints: A folder in which to save every round. An earlier run there moves to a subfolder.
        resume: Continue the run in `checkpoints`, if there is one. Flower's `num_rounds` stays the total.
        keeps_privacy: For a subclass that changes the replies or the model of a private run: whether ε covers that.
        keep, population, seed, validate, trusted_update, min_updates, buffers, frozen, trained: As for `Server`.
        usual, more: Those of Flower's own FedAvg.
    """

    accept_failures: bool
    _usual_tau: float
    """Flower's default for Adam and Adagrad, which differs between its interfaces."""

    def __init__(
        self,
        strategy: StrategyLike = "mean",
        *usual: Any,
        checkpoints: str | os.PathLike[str] | None = None,
        resume: bool = False,
        keeps_privacy: bool | None = None,
        keep: Keep | int | None = None,
        population: int | None = None,
        seed: int = 0,
        validate: Callable[[Model], float] | None = None,
        trusted_update: Callable[[Model], Model] | None = None,
        min_updates: int = 1,
        buffers: Patterns = (),
        frozen: Patterns = (),
        trained: Patterns = (),
        **more: Any,
    ) -> None:
        super().__init__(*usual, **more)
        if resume and checkpoints is None:
            raise InvalidValueError("resume=True needs checkpoints=, the folder of the run.")
        options: dict[str, Any] = {"keep": keep, "population": population, "seed": seed, "min_updates": min_updates}
        options |= {"buffers": listed(buffers), "frozen": listed(frozen), "trained": listed(trained)}
        options |= {"validate": validate, "trusted_update": trusted_update}
        folder = None if checkpoints is None else Path(checkpoints)
        self._run = Run(Strategy.of(strategy), folder, resume, keeps_privacy, options)
        self._announced: tuple[Server | None, int, Blobs] = None, 0, []
        self._inside = False
        self._check_arguments(self._run.strategy)

    def _check_arguments(self, strategy: Strategy) -> None:
        if strategy.sampler and not takes_all(strategy.sampler) and 0 < self._fraction() < 1:
            raise StrategyError(f"{strategy.sampler} sets the size of a round, so leave Flower's fraction at 1.")
        if strategy.privacy.fixed_size and not self.accept_failures:
            raise StrategyError("Under privacy a short round must still be released; drop accept_failures=False.")
        strategy.privacy.check_accountant()  # a missing library must not wait for round 1
        if not strategy.privacy.releases_metrics:
            logger.info("Clients' metrics have no noise, so none is gathered without release_metrics=True.")

    def _wrap(self, *names: str) -> None:
        """Have Flower call `_around_<name>`, which calls the method as a subclass left it.

        So we see what Flower really sends and gets, whether or not the subclass calls `super()`.
        """
        for name in names:
            setattr(self, name, partial(self._enter, getattr(self, f"_around_{name}"), getattr(self, name)))

    def _enter(self, around: Callable[..., Any], method: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        if self._inside:  # the subclass is calling, say to evaluate a candidate, and not Flower
            return method(*given, **named)
        self._inside = True
        try:
            return around(method, *given, **named)
        finally:
            self._inside = False

    @property
    def meld_server(self) -> Server | None:
        """The run's `Server`, with its model, history and ε, once there is a global model."""
        return self._run.server

    @abstractmethod
    def _fraction(self) -> float:
        """The share of the clients that Flower's arguments ask to train."""

    @abstractmethod
    def _to_blobs(self, model: Any) -> Blobs: ...

    @abstractmethod
    def _from_blobs(self, blobs: Blobs) -> Any: ...

    def _steps(self) -> StrategyLike:
        """The strategy for the next round. Presets make it from their attributes, which a subclass may change."""
        return self._run.strategy

    def _on_model(self, new_run: bool) -> None:  # noqa: B027
        """Called when the round or its model has changed."""

    def _on_evaluation(self, entry: dict[str, Any]) -> None:  # noqa: B027
        """Called with each round's evaluation by the clients."""

    def _proximal_mu(self) -> float | None:
        return next((step.mu for step in self._run.strategy.algorithms if type(step) is FedProx), None)

    def _see(self, finished: int, model: Any) -> Any:
        """Take note of the model that Flower holds, and give the one to go on with."""
        handed = self._to_blobs(model)
        current = self._run.see(finished, handed)
        self._announce()
        return model if current == handed else self._from_blobs(current)

    def _begin(self, round: int, model: Any) -> Any:
        """As `_see`, before a round."""
        model = self._see(round - 1, model)
        self._run.retune(Strategy.of(self._steps()))
        return model

    def _sending(self, nodes: Collection[str], models: Sequence[Any], connected: Callable[[], Iterable[Any]]) -> None:
        distinct = [self._to_blobs(model) for model in {id(model): model for model in models}.values()]
        common = distinct[0] if distinct and distinct.count(distinct[0]) == len(distinct) else None
        self._run.sending(nodes, common, connected)
        self._announce()

    def _before_aggregating(self, round: int, initial: Any = None) -> bool:
        """False if the round is done, or beyond the budget. Unit tests come here with no round configured."""
        run = self._run
        if run.server is None:
            run.see(round - 1, self._to_blobs(initial))
        run.catch_up(round - 1)
        self._announce()
        run.retune(Strategy.of(self._steps()))
        return not run.idles(round)

    def _note_replies(self, read: Callable[[], Sequence[Reply]], overridden: bool) -> None:
        """Under privacy it matters whether a subclass hands on the very replies that it got."""
        replies = self._run.strategy.privacy.withhold(lambda: None, read)() if overridden else None
        self._run.received = None if replies is None else [replace(one, model=one.model.copy()) for one in replies]

    def _finish(self, model: Any) -> Any:
        """Commit the model that goes to Flower, and give it as it was saved."""
        handed = self._to_blobs(model)
        saved = self._run.finish(handed or None)
        self._announce()
        return None if saved is None else model if saved == handed else self._from_blobs(saved)

    def _announce(self) -> None:
        run, (server, round, model) = self._run, self._announced
        changed = run.server is not server or run.round != round or run.model is not model
        if changed and run.model and not (run.round and run.failures.untrained):
            self._announced = run.server, run.round, run.model
            self._on_model(new_run=run.server is not server)

    def _evaluates(self, round: int) -> bool:
        """Whether to ask the clients. A server may have stopped between a round and its evaluation."""
        run = self._run
        done = run.replays(round) and (round < run.resumed or "evaluation_by_clients" in run.last_record())
        return run.releases_metrics and not done and not self._no_result(round)

    def _no_result(self, round: int) -> bool:
        """An untrained model is not evaluated, unless the user asked for no training. Nor is a round never run."""
        run = self._run
        return (run.failures.untrained and self._fraction() > 0) or (run.is_over and round > run.round)

    def _usable(self, replies: Sequence[Reply]) -> list[Reply]:
        """The evaluations that count."""
        if not self._run.releases_metrics:
            return []
        if faults := {reply.node or "a client": reply.fault for reply in replies if reply.fault}:
            named = self._run.strategy.privacy.withhold(describe(faults), "")
            logger.warning("Some evaluations were left out.%s", named)
        if not self.accept_failures and any(reply.failed for reply in replies):
            return []
        usable = [reply for reply in replies if not reply.fault]
        return usable if any(reply.weight for reply in usable) else []

    def _evaluated(self, round: int, loss: float | None, metrics: Mapping[str, Any], clients: int) -> None:
        if self._run.releases_metrics:
            numbers = numeric({**metrics, **({} if loss is None else {"loss": loss})})
            self._run.evaluated("clients", numbers)
            entry = {"round": max(round, self._run.round), "loss": loss_in(numbers), "metrics": dict(metrics)}
            self._on_evaluation(entry | {"num_clients": clients})

    @staticmethod
    def _metrics(replies: Sequence[Reply], function: Callable[[list[Any]], Any] | None) -> dict[str, Any]:
        """What the user's function makes of the replies, or else their means."""
        if function and replies:
            try:
                return dict(function([reply.original for reply in replies]))
            except Exception as error:  # one client's odd metric must not end the run
                logger.warning("The function that aggregates metrics raised %.200r. Using plain means.", error)
        return mean_metrics(replies)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._run.strategy)!r})"
