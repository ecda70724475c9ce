"""`Server`: the state between rounds, around `round.run`."""

import logging
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from fedmeld.checkpoints.account import Account
from fedmeld.checkpoints.ancestry import inherited
from fedmeld.checkpoints.folder import rounds_in
from fedmeld.checkpoints.history import History, Record, noted
from fedmeld.checkpoints.keep import Keep
from fedmeld.checkpoints.resume import restore
from fedmeld.checkpoints.snapshot import Settings, Snapshot
from fedmeld.checkpoints.writer import Writer
from fedmeld.errors import InvalidValueError, ModelError, RoundError, StrategyError, listing, warn
from fedmeld.models.containers import Flat, Model
from fedmeld.models.layout import Layout
from fedmeld.models.naming import Patterns, listed
from fedmeld.models.roles import Declared
from fedmeld.models.tensors import Tensor, same_values
from fedmeld.privacy.mechanism import Books
from fedmeld.privacy.spent import Spent
from fedmeld.round.evidence import Evidence, Suspect, news
from fedmeld.round.instructions import Instructions
from fedmeld.round.intake import AT_HAND, Intake
from fedmeld.round.outcome import Outcome
from fedmeld.round.release import Report, release, summary
from fedmeld.round.run import run
from fedmeld.round.setting import Setting
from fedmeld.round.signs import Sampled
from fedmeld.round.stream import is_checked_alone, run_stream
from fedmeld.round.update import Update, Wire
from fedmeld.server.callables import Callables
from fedmeld.server.invitation import Invitation, chosen, draw, sorted_names
from fedmeld.server.state import checked_states, continued, first_snapshot, setting_after, with_model
from fedmeld.steps.sampling import Poisson
from fedmeld.strategy import Strategy, StrategyLike

logger = logging.getLogger("fedmeld")

Folder = str | os.PathLike[str]

type Updates = Iterable[Update | Wire | Model]


@dataclass(frozen=True, eq=False)
class Proposal:
    """A round that has been computed, and waits for `Server.commit`."""

    report: Report
    snapshot: Snapshot

    @property
    def model(self) -> Model:
        """A copy of the new model."""
        return self.snapshot.model()


def _path(folder: Folder) -> Path:
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise InvalidValueError(f"Checkpoints need the path of a folder, not {folder!r:.40}.")
    return Path(folder)


def _named[Given](update: Given) -> Given | Update:
    """The update, if it says whose it is."""
    read: Given | Update = update
    if isinstance(update, bytes | bytearray | memoryview):
        try:
            read = Update.from_bytes(update)
        except ModelError:
            return update  # the intake rejects it
    if not isinstance(read, Update) or read.client is None:
        raise RoundError("The limits on participation need each client's name. Give it: Update(…, client=name).")
    return read


class Server:
    """Holds the global model, and turns each round's updates into the next one.

    Args:
        model: The initial model, in any container that `aggregate` takes. It is copied.
        strategy: A `Strategy`, one step, or their text.
        checkpoints: A folder in which to save every round.
        existing: What to do if it holds a run: "refuse"; "resume" it, if the strategy and the model's
            layout are the same; or "move" it into a subfolder `previous-…` and start afresh. A private
            run that starts from one of the moved run's models takes over the privacy that it spent.
        keep: How many of the last rounds to keep there, or a `Keep`. By default, all.
        population: How many clients there are in all.
        seed: For client selection and other random steps. It has no effect on privacy noise.
        validate: Gives a model's score, higher being better. `Gate` and `Attention` need it.
        trusted_update: Trains the global model on the server's own data and returns it, for `FLTrust`.
        min_updates: A round with fewer accepted updates raises and changes nothing.
        buffers: Shell patterns or indices of statistics, beyond BatchNorm's, to keep out of the strategy.
        frozen: Those of tensors that nobody trains, beyond a module's own. They stay as they are, and are not sent.
        trained: Those of tensors to put through the strategy, though they look frozen or like statistics.
    """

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
        buffers: Patterns = (),
        frozen: Patterns = (),
        trained: Patterns = (),
    ) -> None:
        if existing not in ("refuse", "resume", "move"):
            raise InvalidValueError(f"existing must be 'refuse', 'resume' or 'move', not {existing!r:.40}.")
        policy = keep if keep is None or isinstance(keep, Keep) else Keep(keep)
        declared = Declared(listed(buffers), listed(frozen), listed(trained))
        callables, folder = Callables(validate, trusted_update), None if checkpoints is None else _path(checkpoints)
        resumes = bool(folder and existing == "resume" and rounds_in(folder))
        snapshot = first_snapshot(
            model, Strategy.of(strategy), declared, Settings(seed, population, min_updates, policy), resumes
        )
        callables.require(snapshot.strategy)
        if folder and resumes:
            saved, history, account, head = restore(folder, None)
            snapshot = continued(saved, snapshot, declared, folder)
            self._start(snapshot, history, account, callables, Writer(folder, account, head))
            return
        snapshot.strategy.check_fits(snapshot.layout)
        guarantees = snapshot.strategy.privacy.guarantees
        spent = inherited(folder, snapshot) if folder and guarantees else Spent({})
        snapshot, account = replace(snapshot, ledger=spent.ledger), Account(snapshot.run, spent, guarantees)
        writer = Writer(folder, account, afresh=existing == "move") if folder else None
        self._start(snapshot, History(), account, callables, writer)
        if population and isinstance(self.strategy.sampler, Poisson | None):
            self._caution(population * self.strategy.sampling_rate)
        if self._writer:
            self._writer.write(snapshot, self._history)

    def _start(
        self, snapshot: Snapshot, history: History, account: Account, callables: Callables, writer: Writer | None
    ) -> None:
        self._now = replace(snapshot, states=checked_states(snapshot.strategy, snapshot.states))
        self._history, self._account, self._callables, self._writer = history, account, callables, writer
        self._evidence = Evidence(history.records())
        self._invitation: Invitation | None = None
        self._skipped: Invitation | None = None
        """A secret draw stands until it is released, or skipping would be a way to choose among draws."""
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

        New rounds go to the same folder, unless `checkpoints` is another or None; rounds that they redo
        are moved aside. The privacy spent is the whole run's, and new rounds are charged to this folder too.
        """
        folder, writer = _path(folder), None
        snapshot, history, account, head = restore(folder, round)
        if checkpoints:
            target = folder if checkpoints is True else _path(checkpoints)
            writer = Writer(target, account, head if target.resolve() == folder.resolve() else None)
        server = cls.__new__(cls)
        server._start(snapshot, history, account, Callables(validate, trusted_update), writer)
        return server

    def save(self, folder: Folder, *, follow: bool = False) -> None:
        """Write this round to a folder that is new or holds this run.

        With `follow`, later rounds go there too, and another run that it holds moves to a subfolder.
        """
        folder = _path(folder)
        own = self._writer is not None and self._writer.folder.resolve() == folder.resolve()
        if own and self._writer and self._writer.holds(self.round):
            return
        writer = Writer(folder, self._account, afresh=follow)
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
        return self._now.model()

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

    @property
    def suspects(self) -> dict[str, Suspect]:
        """The clients against whom there is evidence, with why and since which round. Empty under privacy."""
        return dict(self._evidence.suspects)

    def lift(self, client: str) -> None:
        """End a client's ban, and forget the evidence against it so far. This is saved with the last round."""
        if (name := str(client)) not in self.suspects:
            raise InvalidValueError(
                f"{name!r:.80} is no suspect. The suspects are: {listing(self.suspects) or 'none'}."
            )
        self.annotate(lifted=[*(self.last_record or {}).get("lifted", ()), name])

    def epsilon(self, delta: float | None = None) -> float:
        """The privacy spent so far at this δ, by default the strategy's. Infinite without secret noise."""
        return self.strategy.privacy.epsilon(self._account.spent(), delta)

    def would_be_epsilon(self, delta: float | None = None) -> float:
        """What `epsilon` would be if the noise were secret. In a simulation it is repeatable, and protects nobody."""
        return self.strategy.privacy.would_be_epsilon(self._account.spent(), delta)

    def ineligible(self, names: Iterable[str]) -> dict[str, str]:
        """Those of the clients whom privacy's limits on participation bar from the next round, with the reasons."""
        return self.strategy.privacy.barred(self._account.spent(), sorted_names(names, "ineligible"))

    def select(self, available: Iterable[str], size: int | None = None) -> list[str]:
        """Invite clients to the next round: all, or the sampler's choice. Only they may then reply.

        `size` invites that many: at random, or in place of the sampler's own size. Asking again with
        the same arguments gives the same answer. A second draw before a release does not amplify privacy.
        """
        names, last = sorted_names(available, "select"), self._invitation or self._skipped
        if not names:
            raise RoundError("No client is available.")
        if last and last.answers(names, size):
            self._invitation = last
        else:
            last = self._open(draw(self._now, names, size, self.strategy.privacy.barred(self._account.spent(), names)))
        return list(last.invited)

    def invite(self, names: Iterable[str], available: Iterable[str] = ()) -> None:
        """Fix who may reply to the next round by your own choice, which does not amplify privacy."""
        invited, last = sorted_names(names, "invite"), self._invitation
        if not (last and last.invited == invited):
            self._open(chosen(self._now, invited, sorted_names(available, "invite"), last))

    def instructions(self, client: str) -> Instructions:
        """What that client needs, beside the model, to run the strategy's client algorithms this round."""
        layout, states = self._now.layout, self._now.states[bool(self.strategy.sampler) :]
        told = [step.tell(state, str(client)) for step, state in zip(self.strategy.algorithms, states, strict=False)]
        return Instructions.of(self.strategy, layout, self.round, {k: v for arrays in told for k, v in arrays.items()})

    def preview(self, updates: Updates) -> Model:
        """The model that `step` would make of these updates. Nothing changes."""
        self.strategy.privacy.check_preview()
        return self._now.model(self._run(updates, Books(self._account.spent(), self._quote, {}))[1].tensors)

    def annotate(self, **notes: Any) -> None:
        """Add JSON values or tensors, such as an evaluation, to the last round's record in the history."""
        if not self.round:
            raise InvalidValueError("There is no finished round to annotate.")
        last = self._history.last()  # an earlier round's, if the saved history was damaged
        record = noted(last if last and last["round"] == self.round else {"round": self.round}, notes)
        if self._writer and "skipped" in record:
            self._writer.note(record)
        elif self._writer:
            self._writer.annotate(self._now, self._history, record)
        self._history.append(record)
        self._evidence.add(record)

    def step(self, updates: Updates) -> Report:
        """Run one round on a list or generator of updates. If it raises, the model has not changed."""
        proposal, suspects = self.propose(updates), self.suspects
        record = self.commit(proposal)
        level = logging.WARNING if record.get("rejected") else logging.INFO
        if logger.isEnabledFor(level):
            logger.log(level, summary(record))
        for line in news(suspects, self.suspects):
            logger.warning(line)
        return proposal.report

    def propose(self, updates: Updates, rejected: Mapping[str, str] | None = None) -> Proposal:
        """The first half of `step`: compute the round, and change nothing but the privacy spent.

        `rejected` gives the reasons why other invited clients have no update, for the report.
        """
        began = time.perf_counter()
        privacy, books = self.strategy.privacy, Books(self._account.spent(), self._pay, self._account.secrets)
        privacy.check_budget(books.spent, self._is_drawn())
        absent = {str(name): str(reason) for name, reason in (rejected or {}).items()}
        sampled = privacy.withhold(Sampled(self.layout.trained, self._now.tensors), None)
        setting, outcome = self._run(updates, books, absent, sampled)
        if not books.paid:  # the rule drew no noise
            self._spend(privacy.voided)
        states, merging = checked_states(self.strategy, outcome.states), time.perf_counter() - began
        report = release(setting, outcome, sampled, absent)
        report = replace(report, score=self._callables.finite_score(self._now, outcome.tensors))
        self._caution(outcome.size)
        report.timings.update(merge=merging, total=time.perf_counter() - began)
        following = replace(
            self._now, round=report.round, tensors=outcome.tensors, master=outcome.master, states=states
        )
        return Proposal(report, following)

    def commit(
        self, proposal: Proposal | None, model: Model = None, *, keeps_privacy: bool | None = None, **notes: Any
    ) -> Record:
        """The second half of `step`: finish the round, save it, and give its record with the notes added.

        `model` takes the place of the proposal's, and `keeps_privacy` is then as for `adopt`. With no
        proposal the model was made elsewhere, so ε becomes infinite.
        """
        began = time.perf_counter()
        if proposal is None:
            following, report = replace(self._now, round=self.round + 1), self._blank_report()
        elif (proposal.snapshot.run, proposal.snapshot.round) == (self._now.run, self.round + 1):
            following, report = proposal.snapshot, proposal.report
        else:
            raise RoundError("This proposal is not for the server's next round.")
        released = following.tensors
        if proposal is None or model is not None:
            following = with_model(following, model)
            report = replace(report, score=self._callables.finite_score(following, following.tensors))
        self._vouch(following.tensors, released, keeps_privacy if proposal else False)
        following = replace(following, strategy=self.strategy, ledger=self._now.ledger, series=self._now.series)
        record = noted(report.record(self.strategy), notes)
        if self._writer:
            self._writer.write(following, self._history, record)
        self._history.append(record)
        self._evidence.add(record)
        self._now, self._invitation, self._skipped, self._score = following, None, None, report.score
        report.timings["checkpoint"] = time.perf_counter() - began
        report.timings["total"] += report.timings["checkpoint"]
        return record

    def skip(self, reason: str) -> None:
        """Count a round that left the model as it was. It gets no checkpoint, so a resumed run tries it again."""
        told = self.strategy.privacy.withhold(str(reason), "private")  # a reason names or counts clients
        record = self._blank_report().record(self.strategy) | {"skipped": told}
        if self._writer:
            self._writer.note(record)
        self._history.append(record)
        self._skipped = (self._invitation or self._skipped) if self.strategy.privacy.draws_in_secret else None
        self._now, self._invitation = replace(self._now, round=self.round + 1), None

    def adopt(self, model: Model, *, keeps_privacy: bool | None = None) -> None:
        """Make this the last round's model, here and in its checkpoint. The steps keep their state.

        Under privacy, `keeps_privacy` must say whether it was made from released models alone. If not, ε is infinite.
        """
        changed = with_model(self._now, model)
        self._vouch(changed.tensors, self._now.tensors, keeps_privacy)
        changed = replace(changed, ledger=self._now.ledger)
        if self._writer:
            self._writer.rewrite(changed, self._history)
        self._now, self._score = changed, None

    def retune(self, strategy: StrategyLike) -> None:
        """Go on with other settings for the same steps, such as a lower rate."""
        new = Strategy.of(strategy)
        if list(map(type, new.steps)) != list(map(type, self.strategy.steps)) or new.privacy != self.strategy.privacy:
            raise StrategyError(f"A run keeps its steps and its privacy, so '{self.strategy}' cannot become '{new}'.")
        model = Flat(self.layout.names, list(self._now.tensors), None)
        changed = [pair for pair in zip(new.algorithms, self.strategy.algorithms, strict=True) if pair[0] != pair[1]]
        if any(now.local_tensors(model) != was.local_tensors(model) for now, was in changed):
            raise StrategyError("A run keeps its personal layers.")
        self._now = replace(self._now, strategy=new)

    def _blank_report(self) -> Report:
        return Report(self.round + 1, [], {}, {}, {}, 0, {}, timings={"merge": 0.0, "total": 0.0})

    def _open(self, invitation: Invitation) -> Invitation:
        account = self._account
        ticket = None if account.has_drawn else invitation.ticket
        self.strategy.privacy.check_budget(account.spent(), ticket is not None)
        self._caution(invitation.expected)
        account.draw, account.has_drawn = ticket, account.has_drawn or ticket is not None
        self._invitation = invitation
        return invitation

    def _run(
        self, updates: Updates, books: Books, absent: Mapping[str, str] | None = None, sampled: Sampled | None = None
    ) -> tuple[Setting, Outcome]:
        if isinstance(updates, Update | Mapping | str | bytes) or not isinstance(updates, Iterable):
            raise InvalidValueError(f"A round takes a list of updates, not one {type(updates).__name__}.")
        known = self._callables.known(self._now, self._score) | (self._invitation.known() if self._invitation else {})
        setting, at_hand = (
            setting_after(self._now, books=books, convicted=self._evidence.convicted, absent=absent or (), **known),
            isinstance(updates, AT_HAND),
        )
        if self.strategy.privacy.needs_names and not self._invitation:
            updates = list(map(_named, updates)) if at_hand else map(_named, updates)
        intake = Intake(setting, rejected=absent)
        intake.sampled = sampled
        if is_checked_alone(setting) or (setting.streams and not at_hand):
            return setting, run_stream(setting, intake, updates)
        return setting, run(setting, intake.admit(updates))

    def _is_drawn(self) -> bool:
        return bool(self._invitation and self._invitation.ticket and self._invitation.ticket == self._account.draw)

    def _quote(self, clients: Collection[str]) -> Spent:
        return self.strategy.privacy.charged(self._account.spent(), self._is_drawn(), clients)

    def _pay(self, clients: Collection[str]) -> Spent:
        def charge(spent: Spent) -> Spent:
            after = self.strategy.privacy.charged(spent, self._is_drawn(), clients)
            # A second try keeps the denominator, or it would tell how many were drawn, but the draw is used up.
            self._account.draw, self._account.has_drawn, self._skipped = None, False, None
            self._invitation = self._invitation and self._invitation._replace(ticket=None)
            return after

        return self._spend(charge)

    def _spend(self, change: Callable[[Spent], Spent]) -> Spent:
        if self._writer and self._account.is_shared:
            self._writer.hold(self._now)
        spent = self._account.update(change)
        if spent.ledger:
            self._now = replace(self._now, ledger=spent.ledger, series=spent.series)
        return spent

    def _vouch(self, tensors: Sequence[Tensor], proposed: Sequence[Tensor], keeps_privacy: bool | None) -> None:
        def is_new() -> bool:
            return not any(all(map(same_values, tensors, released)) for released in (proposed, self._now.tensors))

        privacy = self.strategy.privacy
        if privacy.is_voided_by("The model is not the one that private_mean released", is_new, keeps_privacy):
            self._spend(privacy.voided)

    def _caution(self, clients: float) -> None:
        if clients and not self._cautioned:
            self._cautioned = True
            if message := self.strategy.privacy.caution(self.layout.merged_size, clients):
                warn(message)

    def __repr__(self) -> str:
        return f"<Server at round {self.round}: {self.strategy}>"
