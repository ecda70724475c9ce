"""One run of a `Server` under Flower's loop, in terms that fit both interfaces: blobs, node ids and replies."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from fedmeld.checkpoints.folder import rounds_in
from fedmeld.errors import BudgetError, ModelError, RoundError, StrategyError, listing
from fedmeld.flower import protocol
from fedmeld.flower.blobs import Blobs, decode, encode
from fedmeld.flower.intake import USE_SITE, check_works_on_a_mean, decoded, give_ids, usual_layout
from fedmeld.flower.log import logger
from fedmeld.flower.names import Names
from fedmeld.flower.replies import Reply, loss_in
from fedmeld.models.containers import Flat, rebuild
from fedmeld.rounds.round import describe
from fedmeld.server.instructions import Instructions
from fedmeld.server.messages import Proposal, Update, summary
from fedmeld.server.server import Server
from fedmeld.steps.base import Step
from fedmeld.steps.clients import FedProx
from fedmeld.strategy import Strategy

MOST_EMPTY_ROUNDS = 3


class Merged(NamedTuple):
    model: Blobs
    accepted: list[Reply]
    """Those whose metrics may be released."""
    figures: dict[str, float]
    rejected: dict[str, str]


@dataclass
class _Round:
    """What is known of the round in progress."""

    connected: Collection[str] | None = None
    asked: Collection[str] | None = None
    """The nodes whose replies count. None if the round was never configured."""
    secret: bool = False
    """Whether our Poisson sampler drew them under privacy."""
    proposal: Proposal | None = None
    proposed: Blobs | None = None
    cause: str | None = None
    """Why nothing was accepted."""


@dataclass
class Run:
    strategy: Strategy
    checkpoints: Path | None
    resume: bool
    options: dict[str, Any]
    """Further arguments of `Server`."""

    server: Server | None = None
    model: Blobs = field(default_factory=list)
    """The global model. Empty until there is one."""
    resumed: int = 0
    """The rounds that an earlier process finished. Flower's loop counts through them, and nothing is sent."""
    trained: bool = False
    failing: str | None = None
    """Why the last round accepted nothing."""

    def __post_init__(self) -> None:
        self._round, self._names = _Round(), Names()
        self._empty_rounds = 0
        self._just_loaded = self._advanced = self._guessed = self._controls_stale = self._warned = False

    @property
    def round(self) -> int:
        return self.server.round if self.server else 0

    @property
    def untrained(self) -> bool:
        """Whether rounds were tried and all failed. Their model is no result, to save or to evaluate."""
        return bool(self.failing) and not self.trained

    def replays(self, round: int) -> bool:
        return self._just_loaded and round <= self.resumed

    def _resumable(self) -> bool:
        return bool(self.resume and self.checkpoints and rounds_in(self.checkpoints))

    def _open(self, model: Any, guessed: bool = False) -> None:
        loading, folder = self._resumable(), None if guessed else self.checkpoints
        existing: Any = "resume" if loading else "move"
        self.server = Server(model, self.strategy, checkpoints=folder, existing=existing, **self.options)
        self.model, history = [] if guessed else encode(self.server.model), self.server.history
        self.resumed, self.trained, self.failing = self.round, self.round > 0, None
        self._names, self._empty_rounds = Names(history), 0
        self._just_loaded, self._advanced, self._guessed = loading and not guessed, False, guessed
        whole = len(history) == self.round and any("nodes" in record for record in history)
        self._controls_stale = self.trained and not whole
        if self._just_loaded:
            logger.info("Resuming after round %d, from %s", self.round, self.checkpoints)

    def see(self, finished: int, model: Blobs) -> Blobs:
        """Flower holds this model after so many rounds. Gives the one to go on with."""
        # A second loop is a second run, unless it starts from the first one's result.
        if not finished and self._advanced and (self.resume or not self.trained or model != self.model):
            self.server, self.model, self._advanced, self._round = None, [], False, _Round()
        if model and not self.model:
            self._open(decode(model).container)
        elif self.server is None and self.checkpoints and self._resumable():  # with no initial model to compare
            self._open(Server.load(self.checkpoints, checkpoints=None).model)
        self.catch_up(finished)
        if model and not self._just_loaded:  # until then, a loop may still hold its initial model
            self._adopt(model)
        return self.model or model

    def catch_up(self, finished: int) -> None:
        """Flower drops a round without a word if nobody was selected, or if SecAgg+ halts."""
        while self.server and self.round < finished:
            self._round.cause = "Flower gave the strategy no results" if self._round.asked else None
            self._skip()

    def _adopt(self, model: Blobs) -> None:
        if self.server and model != self.model:
            self.server.adopt(decode(model))
            self.model = encode(self.server.model)

    def retune(self, strategy: Strategy) -> None:
        if strategy != self.strategy:
            if self.server:
                self.server.retune(strategy)
            self.strategy = strategy

    def select(self, connected: Collection[str], size: int) -> list[str]:
        """The nodes to train. `size` holds unless the strategy's sampler has a size of its own."""
        self._round = _Round(connected)
        if self.server is None or not connected:
            return sorted(connected)
        self._names.expect(self.strategy)
        nodes = {name: node for node, name in self._names.of(connected).items()}
        sized = self.strategy.sampler is None or takes_all(self.strategy.sampler)
        try:
            chosen = [nodes[name] for name in self.server.select(nodes, size if sized else None)]
        except RoundError as error:
            if isinstance(error, BudgetError) or self._names.heard(connected):
                raise
            return sorted(connected)  # the strategy's names match none so far, so let everyone give theirs
        self._round = _Round(connected, chosen, bool(self.strategy.privacy) and self.strategy.sampling_rate < 1)
        return chosen

    @property
    def secret(self) -> bool:
        return self._round.secret

    def sending(self, nodes: Collection[str], model: Blobs | None, connected: Callable[[], Iterable[Any]]) -> None:
        """These nodes are really asked to train, and all from this model if one is given."""
        if self._round.connected is None and nodes:  # a subclass chose them itself
            self._round.connected = list(map(str, connected()))
        if self._round.asked or not self.secret:  # else the one node is a decoy
            self._round.secret &= set(nodes) == set(self._round.asked or ())
            self._round.asked = nodes
        if model:
            with suppress(ModelError):  # a subclass may send it in a form of its own
                self._adopt(model)

    def instructions(self, nodes: Sequence[str], training: bool) -> list[bytes] | None:
        """What each node needs beside the model, if anything. FedProx travels in Flower's own way."""
        steps = self.strategy.algorithms
        if not any(type(step) is not FedProx if training else step.personalises for step in steps):
            return None
        if self.server is None:
            raise self._no_base(steps[0])
        names = self._names.of(nodes)
        told = [self.server.instructions(names[node]) for node in nodes]
        return _as_bytes(told if training else [replace(one, arrays={}) for one in told])

    def merge(self, round: int, replies: Sequence[Reply], accept_failures: bool, secure: bool = False) -> Merged | None:
        """Compute the round, for `finish` to commit. None if nothing can be accepted."""
        if secure:
            check_works_on_a_mean(self.strategy)
        state, named = self._round, self._named(replies)
        drawn, state.proposal = state.secret and state.proposal is None, None  # a draw amplifies one release
        rejected = {name: reply.fault for name, reply in named if reply.fault}
        if not accept_failures and any(reply.failed for reply in replies):
            faults = {str(reply.node or "a client"): str(reply.fault) for reply in replies if reply.failed}
            state.cause = f"accept_failures is False.{describe(faults)}"
            return None
        models = decoded(named, self.strategy, self.server.layout if self.server else None, rejected, secure)
        if self.server is None and models:
            self._guess(models)
            self.catch_up(round - 1)
        invited = self._invited(named, replies, rejected)
        if self.server is None or not (models or (self.strategy.privacy and (invited or state.secret))):
            state.cause = (
                f"No update arrived that can be used.{describe(rejected)}" if rejected else "No reply arrived."
            )
            return None
        updates = [self._update(name, reply, model) for name, reply, model in models]
        self._warn_of_plain_clients([name for name, reply, _ in models if protocol.STEPS not in reply.notes])
        known = False
        try:
            if not drawn:
                self.server.invite(invited, self._names.of(state.connected or ()).values())
            known = True
            state.proposal = self.server.propose(updates, rejected)
        except RoundError as error:
            # Scores that match no name are the user's mistake, unless a silent client may yet bring the name.
            if isinstance(error, BudgetError) or (not known and self._names.heard(state.asked or ())):
                raise
            state.cause = str(error)
            return None
        return self._merged(state.proposal, {name: reply for name, reply, _ in reversed(models)}, bool(invited))

    def _named(self, replies: Sequence[Reply]) -> list[tuple[str, Reply]]:
        """The replies under their clients' names. A failure that gives no id stands for an invited, silent node."""
        state = self._round
        give_ids(replies, configured=state.asked is not None)
        nodes = [reply.node for reply in replies if reply.node and not reply.failed]
        self._names.expect(self.strategy)
        if state.connected is not None and (self._just_loaded or not self._names.heard(nodes)):
            # A control in SCAFFOLD's mean may belong to a client that is gone, or back under another id.
            self._controls_stale |= self._names.release({*state.connected, *nodes})
        self._names.learn(replies, state.connected or (), labels=not state.secret)
        names = self._names.of(reply.node for reply in replies if reply.node)
        return [(names[reply.node], reply) for reply in replies if reply.node]

    def _invited(
        self, named: Sequence[tuple[str, Reply]], replies: Sequence[Reply], rejected: dict[str, str]
    ) -> set[str]:
        """Everyone who counts in the round. The silent are added to the rejected."""
        asked, answered = set(self._names.of(self._round.asked or ()).values()), {name for name, _ in named}
        unsigned = next((reply.fault for reply in replies if reply.node is None), None)
        reason = (
            f"it sent no result; of one such client Flower says that {unsigned}" if unsigned else "it did not reply"
        )
        rejected.update(dict.fromkeys(sorted(asked - answered), reason))
        # Privacy needs a size that was fixed beforehand. Otherwise a subclass may add results that it kept.
        return asked if self.strategy.privacy and self._round.asked is not None else asked | answered

    def _guess(self, models: Sequence[tuple[str, Reply, Flat]]) -> None:
        """With no global model, the layout that most clients have stands in for it."""
        for step in self.strategy.steps:
            if step.needs_base and type(step) is not FedProx:
                raise self._no_base(step)
        names = self._names
        self._open(usual_layout([model for _, _, model in models]), guessed=True)
        self._names = names

    @staticmethod
    def _no_base(step: Step) -> StrategyError:
        return StrategyError(
            f"{step.name} needs the global model that the clients started from. "
            "Give initial parameters, or configure the round before you aggregate it."
        )

    def _update(self, name: str, reply: Reply, model: Flat) -> Update:
        steps, lr, lost = (reply.notes.get(key) for key in (protocol.STEPS, protocol.LR, protocol.LOST_STATE))
        return Update(model, reply.weight, name, reply.metrics, steps, lr, lost is True or self._controls_stale)

    def _warn_of_plain_clients(self, names: Sequence[str]) -> None:
        if names and self.strategy.algorithms and not self._warned:
            self._warned = True
            logger.warning(
                "%s must run on the clients, and does nothing on %s unless they do its part themselves; %s.",
                listing(step.name for step in self.strategy.algorithms),
                "plain Flower clients" if self.strategy.privacy else listing(names),
                USE_SITE,
            )

    def _merged(self, proposal: Proposal, replies: Mapping[str, Reply], invited: bool) -> Merged:
        assert self.server
        state, report, privacy = self._round, proposal.report, self.strategy.privacy
        state.proposed = encode(rebuild(proposal.snapshot.form, proposal.snapshot.tensors))
        accepted = [replies[name] for name in report.accepted]
        if not privacy:
            figures: dict[str, float] = {"accepted": len(accepted), "rejected": len(report.rejected)}
            return Merged(state.proposed, accepted, figures, report.rejected)
        state.cause = f"No update could be used: {min(report.rejected.values())}." if invited and not accepted else None
        return Merged(
            state.proposed, accepted if privacy.release_metrics else [], {"epsilon": self.server.epsilon()}, {}
        )

    def finish(self, model: Blobs | None) -> Blobs | None:
        """End the round with the model that the strategy, or its subclass, hands to Flower. Gives what was saved."""
        state = self._round
        if model is None or (state.proposal is None and model == self.model):
            if state.proposal:
                state.cause = None
            if not state.cause and not self.trained and (state.asked is None or state.asked):
                state.cause = "The strategy returned no new model."
            if state.asked is not None and not state.asked and not state.secret:
                state.cause = None  # nobody was asked, as in a run that only evaluates
            self._skip()
            return model
        if state.proposal and state.cause:  # a private round is released even so
            self._count_empty(state.cause)
        try:
            self._commit(model)
        except ModelError as error:
            state.cause = str(error)
            self._skip()
            return None
        return self.model

    def _commit(self, model: Blobs) -> None:
        state, privacy = self._round, self.strategy.privacy
        ours = state.proposal is not None and model == state.proposed
        if self.server is None:
            self._open(decode(model).container, guessed=True)
        assert self.server
        notes: dict[str, Any] = {"nodes": self._names.unsaved} if state.proposal and self._names.unsaved else {}
        record = self.server.commit(state.proposal, None if ours else decode(model), **{} if privacy else notes)
        self.model = model if ours else encode(self.server.model)
        if state.proposal:
            self._names.unsaved, self._controls_stale = {}, False
        if not (state.proposal and state.cause) and (not state.secret or state.asked):
            self.trained, self.failing, self._empty_rounds = True, None, 0
        if self._guessed and self.checkpoints:
            self.server.save(self.checkpoints, follow=True)
        self._round, self._just_loaded, self._advanced, self._guessed = _Round(), False, True, False
        line = summary(record) if state.proposal else f"round {self.round}: aggregated by the subclass"
        line += f"; ε = {self.server.epsilon():.4g} at δ = {privacy.delta:g}" if privacy else ""
        (logger.warning if record.get("rejected") else logger.info)(line)

    def _skip(self) -> None:
        cause, self._round = self._round.cause, _Round()
        if cause and self.strategy.privacy:
            cause = cause.partition(" '")[0].partition(' "')[0]  # without the clients' names
        if cause:
            log, model = (logger.warning, "unchanged") if self.trained else (logger.error, "still untrained")
            log("Round %d accepted nothing, and the model is %s. %s", self.round + 1, model, cause)
            self._count_empty(cause)
        if self._guessed:  # no round has confirmed that layout
            self.server, self._guessed = None, False
        if self.server:
            self.server.skip(cause or "Nothing was aggregated.")
            self._advanced = True

    def _count_empty(self, cause: str) -> None:
        self.failing, self._empty_rounds = cause, self._empty_rounds + 1
        if self._empty_rounds >= MOST_EMPTY_ROUNDS:
            raise RoundError(f"{self._empty_rounds} rounds in a row accepted nothing, so the run stops. {cause}")

    @property
    def releases_metrics(self) -> bool:
        return not self.strategy.privacy or self.strategy.privacy.release_metrics

    def last_record(self) -> dict[str, Any]:
        return (self.server.last_record if self.server else None) or {}

    def evaluated(self, by: str, metrics: Mapping[str, float]) -> None:
        """Put an evaluation by the "server" or the "clients" in the history. The server's own comes first."""
        if self.server and self.round and metrics:
            loss = loss_in(metrics)
            notes = {f"evaluation_by_{by}": dict(metrics)}
            if loss is not None and (by == "server" or not self._server_gave_loss()):
                notes["evaluation"] = {"loss": loss, **metrics}
            self.server.annotate(**notes)

    def _server_gave_loss(self) -> bool:
        return {"evaluation", "evaluation_by_server"} <= self.last_record().keys()


def takes_all(sampler: Step) -> bool:
    """Whether its size is the share 1.0, which leaves the size of a round to Flower's arguments."""
    size = getattr(sampler, "size", None)
    return isinstance(size, float) and size == 1


def _as_bytes(instructions: Sequence[Instructions]) -> list[bytes]:
    """A control is as large as the model and most clients are told the same, so equal ones share their bytes."""
    keys = [tuple(a.tobytes() if a.size < 64 else id(a) for a in told.arrays.values()) for told in instructions]
    distinct = {key: bytes(told) for key, told in dict(zip(keys, instructions, strict=True)).items()}
    return [distinct[key] for key in keys]
