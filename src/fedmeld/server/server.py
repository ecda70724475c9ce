"""`Server`."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from fedmeld import accounting
from fedmeld.checkpoints import snapshot as snapshots
from fedmeld.checkpoints.folder import HISTORY, head_of, most_spent, read_newest
from fedmeld.checkpoints.history import History, Record, read_history
from fedmeld.checkpoints.keep import Keep
from fedmeld.checkpoints.snapshot import Settings, Snapshot
from fedmeld.checkpoints.writer import Writer
from fedmeld.errors import InvalidValueError, ModelError, RoundError, StrategyError, warn
from fedmeld.models.containers import Model, flatten, rebuild
from fedmeld.models.tensors import Tensor
from fedmeld.rounds.round import Outcome, Round, describe
from fedmeld.rounds.screening import check_finite
from fedmeld.rounds.stream import merge_stream
from fedmeld.server.instructions import Instructions
from fedmeld.server.intake import Intake
from fedmeld.server.messages import Report, Update, averaged, summary
from fedmeld.server.setup import checked_states, first_snapshot
from fedmeld.steps.base import State
from fedmeld.steps.sampling import Poisson
from fedmeld.strategy import Strategy, StrategyLike

logger = logging.getLogger("fedmeld")

Folder = str | os.PathLike[str]


class _Invitation(NamedTuple):
    available: list[str]
    invited: list[str]
    states: Sequence[State]


class Server:
    """Holds the global model, and turns each round's updates into the next one.

    Args:
        model: The initial model, in any container that `aggregate` takes. It is copied.
        strategy: A `Strategy`, one step, or their text.
        checkpoints: A folder, holding no run yet, in which to save every round.
        keep: How many of the last rounds to keep there, or a `Keep`. By default, all.
        population: How many clients there are in all.
        seed: For client selection and other random steps. It has no effect on privacy noise.
        validate: Gives a model's score, higher being better. `Gate` and `Attention` need it.
        trusted_update: Trains the global model on the server's own data and returns it, for `FLTrust`.
        min_updates: A round with fewer accepted updates raises and changes nothing.
        buffers: Shell patterns or indices of statistics, beyond BatchNorm's, to keep out of the strategy.
    """

    _writer: Writer | None

    def __init__(
        self,
        model: Model,
        strategy: StrategyLike = "mean",
        *,
        checkpoints: Folder | None = None,
        keep: Keep | int | None = None,
        population: int | None = None,
        seed: int = 0,
        validate: Callable[[Model], float] | None = None,
        trusted_update: Callable[[Model], Model] | None = None,
        min_updates: int = 1,
        buffers: Iterable[str | int] = (),
    ) -> None:
        policy = keep if keep is None or isinstance(keep, Keep) else Keep(keep)
        snapshot = first_snapshot(
            model, Strategy.of(strategy), buffers, Settings(seed, population, min_updates, policy)
        )
        self._start(snapshot, History(), validate, trusted_update)
        self._require_callables()
        if population and isinstance(self.strategy.sampler, Poisson | None):
            self._caution(population * self.strategy.sampling_rate)
        if checkpoints is not None:
            self._writer = Writer(Path(checkpoints))
            self._writer.write(snapshot, self._history)

    def _start(
        self,
        snapshot: Snapshot,
        history: History,
        validate: Callable[[Model], float] | None,
        trusted_update: Callable[[Model], Model] | None,
    ) -> None:
        self._now, self._history = snapshot, history
        self._validate, self._trusted_update = validate, trusted_update
        self._writer = None
        self._invitation: _Invitation | None = None
        self._score: float | None = None
        self._cautioned = snapshot.round > 0

    @classmethod
    def load(
        cls,
        folder: Folder,
        round: int | None = None,
        *,
        validate: Callable[[Model], float] | None = None,
        trusted_update: Callable[[Model], Model] | None = None,
        checkpoints: Folder | Literal[True] | None = True,
    ) -> Self:
        """Resume from the newest whole checkpoint, or from a chosen round. Loading writes nothing.

        The privacy spent is the whole run's, whichever round is chosen. New rounds go to the same
        folder, unless `checkpoints` is another or None; rounds that they redo are moved aside.
        """
        folder = Path(folder)
        head = head_of(folder)
        snapshot = read_newest(folder, snapshots.read, round)
        ledger = most_spent(snapshot.ledger, head_of(folder).ledger)
        server = cls.__new__(cls)
        history = History(read_history(folder / HISTORY, snapshot.round))
        server._start(
            replace(snapshot, ledger=ledger, states=checked_states(snapshot.strategy, snapshot.states)),
            history,
            validate,
            trusted_update,
        )
        if checkpoints is True or (checkpoints and Path(checkpoints).resolve() == folder.resolve()):
            server._writer = Writer(folder, head)
        elif checkpoints:
            server._writer = Writer(Path(checkpoints))
        return server

    def save(self, folder: Folder) -> None:
        """Write this round to a folder that is new or holds this run."""
        own = self._writer is not None and self._writer.folder.resolve() == Path(folder).resolve()
        if own and self._writer and self._writer.holds(self.round):
            return
        writer = Writer(Path(folder))
        writer.write(self._now, self._history)
        if own:
            self._writer = writer

    def close(self) -> None:
        """Stop saving rounds, and let another process write to the folder."""
        self._writer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def model(self) -> Model:
        """A copy of the global model, in the initial model's container."""
        return self._as_model(self._now.tensors)

    @property
    def round(self) -> int:
        """The rounds finished."""
        return self._now.round

    @property
    def strategy(self) -> Strategy:
        return self._now.strategy

    @property
    def history(self) -> list[Record]:
        """One record for each finished round, as in a checkpoint's history.jsonl."""
        return self._history.records()

    def epsilon(self, delta: float | None = None) -> float:
        """The privacy spent so far at this δ, by default the strategy's. Infinite without privacy."""
        privacy = self.strategy.privacy
        return accounting.epsilon(self._now.ledger, privacy.delta if delta is None else delta) if privacy else math.inf

    def select(self, available: Iterable[str]) -> list[str]:
        """Invite clients to the next round: all, or the sampler's choice. Only they may then reply.

        Asking again with the same names gives the same answer.
        """
        if isinstance(available, str):
            raise InvalidValueError("select takes a list of client names, not one string.")
        names, sampler, privacy = sorted(set(map(str, available))), self.strategy.sampler, self.strategy.privacy
        if not names:
            raise RoundError("No client is available.")
        if self._invitation and self._invitation.available == names:
            return list(self._invitation.invited)
        round = self._round()
        round.check_names(names)
        invited = names
        if sampler:
            context = round.contexts()[0]
            context.secret = privacy.secret("selection", self.round) if privacy else None
            invited = sorted(set(sampler.draw(names, context)))
            round.states = [context.state, *round.states[1:]]
        invitation = _Invitation(names, invited, round.states)
        self._check_budget(self.strategy.sampling_rate)
        self._caution(self._expected(invitation))
        self._invitation = invitation
        return list(invited)

    def instructions(self, client: str) -> Instructions:
        """What that client needs, beside the model, to run the strategy's client algorithms this round."""
        layout, states = self._now.layout, self._now.states[bool(self.strategy.sampler) :]
        told = [step.tell(state, str(client)) for step, state in zip(self.strategy.algorithms, states, strict=False)]
        return Instructions.of(self.strategy, layout, self.round, {k: v for arrays in told for k, v in arrays.items()})

    def preview(self, updates: Iterable[Update]) -> Model:
        """The model that `step` would make of these updates. Nothing changes."""
        if self.strategy.privacy and self.strategy.privacy.insecure_noise_seed is None:
            raise StrategyError("A preview of a private round would be a release that the ledger does not count.")
        self._require_callables()
        round = self._prepared_round()
        return rebuild(self._now.form, self._merge(round, self._intake(round), updates).tensors)

    def annotate(self, **notes: Any) -> None:
        """Add JSON values, such as an evaluation, to the last round's record in the history."""
        record = self._history.last()
        if record is None:
            raise InvalidValueError("There is no finished round to annotate.")
        record |= notes
        if self._writer:
            self._writer.annotate(self._now, self._history, record)
        self._history.append(record)

    def step(self, updates: Iterable[Update]) -> Report:
        """Run one round on a list or generator of updates. If it raises, the model has not changed."""
        began = time.perf_counter()
        if isinstance(updates, Update | Mapping | str) or not isinstance(updates, Iterable):
            raise InvalidValueError(f"step takes a list of updates, not one {type(updates).__name__}.")
        self._require_callables()
        # Sampling amplifies privacy only if our own sampler drew the round.
        rate = self.strategy.sampling_rate if self._invitation else 1.0
        self._check_budget(rate)
        round = self._prepared_round()
        intake = self._intake(round)
        outcome = self._merge(round, intake, updates)
        states = self._next_states(outcome, intake)
        merged = time.perf_counter()
        score = self._score_of(outcome.tensors) if self._validate else None
        report = self._report(outcome, intake, score, {"merge": merged - began})
        record = report.record(self.strategy)

        writing = time.perf_counter()
        if privacy := self.strategy.privacy:  # charged even if the write fails: it may have left the model behind
            self._now = replace(self._now, ledger=privacy.charged(self._now.ledger, self.strategy.sampling_rate, rate))
            self._invitation = None
        following = replace(
            self._now, round=self.round + 1, tensors=outcome.tensors, master=outcome.master, states=states
        )
        if self._writer:
            self._writer.write(following, self._history, record)
        self._history.append(record)
        self._now, self._invitation, self._score = following, None, score
        ended = time.perf_counter()
        report.timings.update(checkpoint=ended - writing, total=ended - began)
        level = logging.WARNING if record.get("rejected") else logging.INFO
        if logger.isEnabledFor(level):
            logger.log(level, summary(record))
        return report

    def _round(self) -> Round:
        now = self._now
        return Round(now.strategy, now.layout, now.tensors, now.master, now.round, now.states, now.settings.seed)

    def _prepared_round(self) -> Round:
        round = self._round()
        round.population = self._now.settings.population
        if self._invitation:
            round.states, round.expected = self._invitation.states, self._expected(self._invitation)
            round.available = len(self._invitation.available)
        if self.strategy.needs("validate"):
            round.validate = self._score_of
            round.own_score = self._score_of(self._now.tensors) if self._score is None else self._score
        if self.strategy.needs("trusted_update") and self._trusted_update:
            round.trusted = self._trusted(self._trusted_update(self.model))
        return round

    def _intake(self, round: Round) -> Intake:
        return Intake(round, self._invitation and set(self._invitation.invited))

    def _merge(self, round: Round, intake: Intake, updates: Iterable[Update]) -> Outcome:
        if self.strategy.streams and not isinstance(updates, Sequence):
            outcome = merge_stream(round, intake.stream(updates), lambda: self._closed(round, intake))
        else:
            entries = intake.collect(updates)
            outcome = round.merge(entries, self._closed(round, intake), measure=True)
        if len(outcome.accepted) < (least := self._now.settings.min_updates) and not self.strategy.privacy:
            raise RoundError(
                f"{len(outcome.accepted)} updates were accepted, and min_updates is {least}.{describe(round.rejected)}"
            )
        return outcome

    def _closed(self, round: Round, intake: Intake) -> int:
        """The round's size, now that all its updates have arrived."""
        if not self._invitation:
            round.check_names(list(intake.names))
            self._caution(intake.size())
        return intake.size()

    def _next_states(self, outcome: Outcome, intake: Intake) -> list[State]:
        if sampler := self.strategy.sampler:
            sampler.observe({name: intake.metrics.get(name, {}) for name in outcome.accepted}, outcome.contexts[0])
        return checked_states(self.strategy, [context.state for context in outcome.contexts])

    def _report(self, outcome: Outcome, intake: Intake, score: float | None, timings: dict[str, float]) -> Report:
        privacy, accepted = self.strategy.privacy, list(outcome.accepted)
        metrics = averaged(intake.metrics, outcome.accepted) if not privacy or privacy.release_metrics else {}
        # Under privacy the true shares would tell whose delta was clipped, and by how much.
        influence = {name: 1 / len(accepted) for name in accepted} if privacy else outcome.influence()
        finite_score = score if score is not None and math.isfinite(score) else None
        return Report(
            self.round + 1, accepted, dict(sorted((intake.repeated | intake.rejected).items())), influence,
            {} if privacy else outcome.norms, outcome.f, metrics, finite_score, timings,
        )  # fmt: skip

    def _as_model(self, tensors: Sequence[Tensor]) -> Model:
        return rebuild(self._now.form, self._now.layout.copy(tensors))

    def _score_of(self, tensors: Sequence[Tensor]) -> float:
        assert self._validate is not None
        score: Any = self._validate(self._as_model(tensors))
        try:
            return float(score)
        except (TypeError, ValueError):
            raise InvalidValueError(f"validate must return one number, not {score!r:.60}.") from None

    def _trusted(self, result: Update | Model) -> list[Tensor]:
        try:
            tensors = self._now.layout.conform(flatten(result.model if isinstance(result, Update) else result))
        except ModelError as error:
            raise ModelError(f"trusted_update must return a model: {error}.") from None
        check_finite(self._now.layout, tensors, "The trusted update")
        return tensors

    def _require_callables(self) -> None:
        for name, given in (("validate", self._validate), ("trusted_update", self._trusted_update)):
            if (step := self.strategy.needs(name)) and not callable(given):
                raise StrategyError(f"{step.name} needs the callable {name}=, given to Server or Server.load.")

    def _expected(self, invitation: _Invitation) -> float:
        if isinstance(self.strategy.sampler, Poisson):
            return self.strategy.sampling_rate * (self._now.settings.population or len(invitation.available))
        return len(invitation.invited)

    def _check_budget(self, rate: float) -> None:
        if privacy := self.strategy.privacy:
            privacy.check_budget(self._now.ledger, self.strategy.sampling_rate, rate)

    def _caution(self, clients: float) -> None:
        privacy = self.strategy.privacy
        if privacy and clients and not self._cautioned:
            self._cautioned = True
            if message := privacy.caution(self._now.layout.trained.size, clients, self.strategy.sampling_rate):
                warn(message)

    def __repr__(self) -> str:
        return f"<Server at round {self.round}: {self.strategy}>"
