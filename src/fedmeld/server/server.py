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
from fedmeld.checkpoints.folder import HISTORY, head_of, most_spent, read_newest, rounds_in
from fedmeld.checkpoints.history import History, Record, read_history
from fedmeld.checkpoints.keep import Keep
from fedmeld.checkpoints.snapshot import Settings, Snapshot
from fedmeld.checkpoints.writer import Writer
from fedmeld.errors import InvalidValueError, ModelError, RoundError, StrategyError, warn
from fedmeld.models.containers import Model, flatten, rebuild
from fedmeld.models.layout import Layout
from fedmeld.models.tensors import Tensor
from fedmeld.rounds.round import Outcome, Round, describe
from fedmeld.rounds.screening import check_finite
from fedmeld.rounds.stream import merge_stream
from fedmeld.server.instructions import Instructions
from fedmeld.server.intake import Intake
from fedmeld.server.messages import Proposal, Report, Update, averaged, summary
from fedmeld.server.setup import checked_states, continued, first_snapshot, with_model
from fedmeld.steps.base import State
from fedmeld.steps.sampling import Poisson, Uniform
from fedmeld.strategy import Strategy, StrategyLike

logger = logging.getLogger("fedmeld")

Folder = str | os.PathLike[str]

_NO_NOISE = (0.0, 1.0)


class _Invitation(NamedTuple):
    available: list[str]
    invited: list[str]
    states: Sequence[State]
    drawn: bool = True
    """Whether the strategy chose, rather than the caller."""
    size: int | None = None


class Server:
    """Holds the global model, and turns each round's updates into the next one.

    Args:
        model: The initial model, in any container that `aggregate` takes. It is copied.
        strategy: A `Strategy`, one step, or their text.
        checkpoints: A folder in which to save every round.
        existing: What to do if it holds a run: "refuse"; "resume" it, if the strategy and the model's
            layout are the same; or "move" it into a subfolder `previous-…` and start afresh.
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
        existing: Literal["refuse", "resume", "move"] = "refuse",
        keep: Keep | int | None = None,
        population: int | None = None,
        seed: int = 0,
        validate: Callable[[Model], float] | None = None,
        trusted_update: Callable[[Model], Model] | None = None,
        min_updates: int = 1,
        buffers: Iterable[str | int] = (),
    ) -> None:
        if existing not in ("refuse", "resume", "move"):
            raise InvalidValueError(f"existing must be 'refuse', 'resume' or 'move', not {existing!r:.40}.")
        policy = keep if keep is None or isinstance(keep, Keep) else Keep(keep)
        snapshot = first_snapshot(
            model, Strategy.of(strategy), buffers, Settings(seed, population, min_updates, policy)
        )
        self._start(snapshot, History(), validate, trusted_update)
        self._require_callables()
        if checkpoints is not None and existing == "resume" and rounds_in(Path(checkpoints)):
            saved = Server.load(checkpoints)
            self._start(continued(saved._now, snapshot, checkpoints), saved._history, validate, trusted_update)
            self._writer = saved._writer
            return
        if population and isinstance(self.strategy.sampler, Poisson | None):
            self._caution(population * self.strategy.sampling_rate)
        if checkpoints is not None:
            self._writer = Writer(Path(checkpoints), afresh=existing == "move")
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

    def save(self, folder: Folder, *, follow: bool = False) -> None:
        """Write this round to a folder that is new or holds this run.

        With `follow`, later rounds go there too, and another run that it holds moves to a subfolder.
        """
        own = self._writer is not None and self._writer.folder.resolve() == Path(folder).resolve()
        if own and self._writer and self._writer.holds(self.round):
            return
        writer = Writer(Path(folder), afresh=follow)
        writer.write(self._now, self._history)
        if own or follow:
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
    def layout(self) -> Layout:
        """The names, shapes, dtypes and roles of the model's tensors."""
        return self._now.layout

    @property
    def history(self) -> list[Record]:
        """One record for each finished round, as in a checkpoint's history.jsonl."""
        return self._history.records()

    @property
    def last_record(self) -> Record | None:
        return self._history.last()

    def epsilon(self, delta: float | None = None) -> float:
        """The privacy spent so far at this δ, by default the strategy's. Infinite without privacy."""
        privacy = self.strategy.privacy
        return accounting.epsilon(self._now.ledger, privacy.delta if delta is None else delta) if privacy else math.inf

    def select(self, available: Iterable[str], size: int | None = None) -> list[str]:
        """Invite clients to the next round: all, or the sampler's choice. Only they may then reply.

        `size` invites that many: at random, or in place of the sampler's own size. Asking again with
        the same arguments gives the same answer.
        """
        if isinstance(available, str):
            raise InvalidValueError("select takes a list of client names, not one string.")
        names, sampler, privacy = sorted(set(map(str, available))), self.strategy.sampler, self.strategy.privacy
        if not names:
            raise RoundError("No client is available.")
        if (last := self._invitation) and last.drawn and (last.available, last.size) == (names, size):
            return list(last.invited)
        if size is not None:
            sampler = type(sampler)(**dict(sampler) | {"size": size}) if sampler else Uniform(size=size)
        round = self._round()
        round.check_names(names)
        invited = names
        if sampler:
            context = round.contexts()[0]
            context.secret = privacy.secret("selection", self.round) if privacy else None
            invited = sorted(set(sampler.draw(names, context)))
            if self.strategy.sampler:
                round.states = [context.state, *round.states[1:]]
        invitation = _Invitation(names, invited, round.states, size=size)
        self._check_budget(self.strategy.sampling_rate)
        self._caution(self._expected(invitation))
        self._invitation = invitation
        return list(invited)

    def invite(self, names: Iterable[str], available: Iterable[str] = ()) -> None:
        """Fix who may reply to the next round by your own choice, which does not amplify privacy."""
        invited = sorted(set(map(str, names)))
        if self._invitation and self._invitation.invited == invited:
            return
        round, everyone = self._round(), sorted({*invited, *map(str, available)})
        if self._invitation:
            round.states = self._invitation.states
        round.check_names(everyone)
        self._check_budget(1.0)
        self._caution(len(invited))
        self._invitation = _Invitation(everyone, invited, round.states, drawn=False)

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
        if self._writer and "skipped" in record:
            self._writer.note(record)
        elif self._writer:
            self._writer.annotate(self._now, self._history, record)
        self._history.append(record)

    def step(self, updates: Iterable[Update]) -> Report:
        """Run one round on a list or generator of updates. If it raises, the model has not changed."""
        proposal = self.propose(updates)
        record = self.commit(proposal)
        level = logging.WARNING if record.get("rejected") else logging.INFO
        if logger.isEnabledFor(level):
            logger.log(level, summary(record))
        return proposal.report

    def propose(self, updates: Iterable[Update], rejected: Mapping[str, str] | None = None) -> Proposal:
        """The first half of `step`: compute the round, and change nothing but the privacy spent.

        `rejected` gives the reasons why other invited clients have no update, for the report.
        """
        began = time.perf_counter()
        if isinstance(updates, Update | Mapping | str) or not isinstance(updates, Iterable):
            raise InvalidValueError(f"step takes a list of updates, not one {type(updates).__name__}.")
        self._require_callables()
        # Sampling amplifies privacy only if our own sampler drew the round.
        rate = self.strategy.sampling_rate if self._invitation and self._invitation.drawn else 1.0
        self._check_budget(rate)
        round = self._prepared_round()
        round.rejected.update(rejected or {})
        intake = self._intake(round)
        outcome = self._merge(round, intake, updates)
        states = self._next_states(outcome, intake)
        merged = time.perf_counter()
        report = self._report(outcome, intake, self._finite_score(outcome.tensors), {"merge": merged - began})
        if privacy := self.strategy.privacy:  # charged even if a write fails: it may have left the model behind
            self._now = replace(self._now, ledger=privacy.charged(self._now.ledger, self.strategy.sampling_rate, rate))
            self._invitation = None
            if self._writer:
                self._writer.charge(self._now)
        report.timings["total"] = time.perf_counter() - began
        following = replace(
            self._now, round=report.round, tensors=outcome.tensors, master=outcome.master, states=states
        )
        return Proposal(report, following)

    def commit(self, proposal: Proposal | None, model: Model = None, **notes: Any) -> Record:
        """The second half of `step`: finish the round, save it, and give its record with the notes added.

        `model` takes the place of the proposal's. With no proposal it was made elsewhere, so ε becomes infinite.
        """
        began = time.perf_counter()
        if proposal is None:
            following, report = replace(self._now, round=self.round + 1), self._blank_report()
        elif (proposal.snapshot.run, proposal.snapshot.round) == (self._now.run, self.round + 1):
            following, report = replace(proposal.snapshot, ledger=self._now.ledger), proposal.report
        else:
            raise RoundError("This proposal is not for the server's next round.")
        if proposal is None and self.strategy.privacy:
            following = replace(following, ledger={**following.ledger, _NO_NOISE: 1})
        if proposal is None or model is not None:
            following = with_model(following, model)
            report = replace(report, score=self._finite_score(following.tensors))
        record = report.record(self.strategy) | notes
        if self._writer:
            self._writer.write(following, self._history, record)
        self._history.append(record)
        self._now, self._invitation, self._score = following, None, report.score
        report.timings["checkpoint"] = time.perf_counter() - began
        report.timings["total"] += report.timings["checkpoint"]
        return record

    def skip(self, reason: str) -> None:
        """Count a round that left the model as it was. It gets no checkpoint, so a resumed run tries it again."""
        record = self._blank_report().record(self.strategy) | {"skipped": reason}
        if self._writer:
            self._writer.note(record)
        self._history.append(record)
        self._now, self._invitation = replace(self._now, round=self.round + 1), None

    def adopt(self, model: Model) -> None:
        """Make this the last round's model, here and in its checkpoint. The steps keep their state."""
        changed = with_model(self._now, model)
        if self._writer:
            self._writer.rewrite(changed, self._history)
        self._now, self._score = changed, None

    def retune(self, strategy: StrategyLike) -> None:
        """Go on with other settings for the same steps, such as a lower rate."""
        new = Strategy.of(strategy)
        if list(map(type, new.steps)) != list(map(type, self.strategy.steps)) or new.privacy != self.strategy.privacy:
            raise StrategyError(f"A run keeps its steps and its privacy, so '{self.strategy}' cannot become '{new}'.")
        model = flatten(rebuild(self._now.form, self._now.tensors))
        if new.layout(model).local.indices != self._now.layout.local.indices:
            raise StrategyError("A run keeps its personal layers.")
        self._now = replace(self._now, strategy=new)

    def _blank_report(self) -> Report:
        return Report(self.round + 1, [], {}, {}, {}, 0, {}, timings={"merge": 0.0, "total": 0.0})

    def _finite_score(self, tensors: Sequence[Tensor]) -> float | None:
        score = self._score_of(tensors) if self._validate else math.nan
        return score if math.isfinite(score) else None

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
        return Report(
            self.round + 1, accepted, dict(sorted((intake.repeated | intake.rejected).items())), influence,
            {} if privacy else outcome.norms, outcome.f, metrics, score, timings,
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
        if invitation.drawn and isinstance(self.strategy.sampler, Poisson):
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
