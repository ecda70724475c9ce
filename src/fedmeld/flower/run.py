"""One run of a `Server` under Flower's loop, in terms that fit both interfaces: blobs, node ids and replies."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from fedmeld.checkpoints.folder import rounds_in
from fedmeld.errors import BudgetError, ModelError, RoundError, describe, listing
from fedmeld.flower import protocol, secure_sum
from fedmeld.flower.blobs import Blobs, decode, encode
from fedmeld.flower.decoding import check_works_on_a_mean, decoded, usual_layout
from fedmeld.flower.failures import Failures
from fedmeld.flower.log import logger
from fedmeld.flower.names import Names
from fedmeld.flower.nodes import Nodes, lacks_base
from fedmeld.flower.replies import Reply, loss_in
from fedmeld.models.containers import Flat, rebuild
from fedmeld.models.tensors import read_whole
from fedmeld.round.evidence import news
from fedmeld.round.release import summary
from fedmeld.round.update import Update
from fedmeld.server.server import Proposal, Server
from fedmeld.steps.clients import FedProx
from fedmeld.strategy import Strategy


class Merged(NamedTuple):
    model: Blobs
    accepted: list[Reply]
    """Those whose metrics may be released."""
    figures: dict[str, float]
    rejected: dict[str, str]


def _contents(replies: Iterable[Reply]) -> list[tuple[str, Blobs]]:
    return sorted(((str(reply.node), reply.model) for reply in replies if not reply.fault), key=lambda pair: pair[0])


class Run:
    """Keeps a `Server` in step with Flower's loop, which counts the rounds and holds the model."""

    def __init__(
        self,
        strategy: Strategy,
        checkpoints: Path | None,
        resume: bool,
        keeps_privacy: bool | None,
        options: dict[str, Any],
    ) -> None:
        """`options` are further arguments of `Server`."""
        self.strategy, self.checkpoints, self.resume, self.options = strategy, checkpoints, resume, options
        self.keeps_privacy = keeps_privacy
        self.is_over = False
        """Whether the privacy budget is spent. Flower's loop counts through the rounds left, and nothing is sent."""
        self.server: Server | None = None
        self.model: Blobs = []
        """The global model. Empty until there is one."""
        self.resumed = 0
        """The rounds that an earlier process finished. Flower's loop counts through them, and nothing is sent."""
        self.nodes, self.failures = Nodes(), Failures()
        self._just_loaded = self._advanced = self._guessed = self._warned = False
        self._begin_round()

    def _begin_round(self, connected: Collection[str] | None = None) -> None:
        self.nodes.begin_round(connected)
        self._proposal: Proposal | None = None
        self._proposed: Blobs | None = None
        self._cause: str | None = None
        """Why nothing was accepted."""
        self.received: Sequence[Reply] | None = None
        """The replies as Flower gave them, if a subclass has them before `merge` does."""

    @property
    def round(self) -> int:
        return self.server.round if self.server else 0

    def replays(self, round: int) -> bool:
        return self._just_loaded and round <= self.resumed

    def idles(self, round: int) -> bool:
        return self.is_over or self.replays(round)

    @contextmanager
    def within_budget(self) -> Iterator[None]:
        """A spent budget ends the run with the model that it has, unless it has yet to train one."""
        try:
            yield
        except BudgetError as error:
            if not self.round:
                raise
            self.is_over = True
            self._begin_round()
            logger.warning("The run ends after round %d. %s", self.round, error)

    def _resumable(self) -> bool:
        return bool(self.resume and self.checkpoints and rounds_in(self.checkpoints))

    def _open(self, model: Any, guessed: bool = False) -> None:
        loading, folder = self._resumable(), None if guessed else self.checkpoints
        existing: Any = "resume" if loading else "move"
        self.server = Server(model, self.strategy, checkpoints=folder, existing=existing, **self.options)
        self.model, history = [] if guessed else encode(self.server.model), self.server.history
        self.resumed, self.failures = self.round, Failures(trained=self.round > 0)
        self._just_loaded, self._advanced, self._guessed = loading and not guessed, False, guessed
        whole = len(history) == self.round and any("nodes" in record for record in history)
        self.nodes.names, self.nodes.controls_stale = Names(history), self.round > 0 and not whole
        if self._just_loaded:
            logger.info("Resuming after round %d, from %s", self.round, self.checkpoints)

    def see(self, finished: int, model: Blobs) -> Blobs:
        """Flower holds this model after so many rounds. Gives the one to go on with."""
        # A second loop is a second run, unless it starts from the first one's result.
        if not finished and self._advanced and (self.resume or not self.failures.trained or model != self.model):
            self.server, self.model, self._advanced, self.is_over = None, [], False, False
            self._begin_round()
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
        while self.server and self.round < finished and not self.is_over:
            self._cause = "Flower gave the strategy no results" if self.nodes.asked else None
            self._skip()

    def _adopt(self, model: Blobs) -> None:
        if self.server and model != self.model:
            self.server.adopt(decode(model), keeps_privacy=self.keeps_privacy)
            self.model = encode(self.server.model)

    def retune(self, strategy: Strategy) -> None:
        if strategy != self.strategy:
            if self.server:
                self.server.retune(strategy)
            self.strategy = strategy

    def select(self, connected: Collection[str], size: int) -> list[str]:
        """Begin a round, and give the nodes to train."""
        self._begin_round(connected)
        return self.nodes.select(self.server, connected, size) if self.server and connected else sorted(connected)

    def sending(self, nodes: Collection[str], model: Blobs | None, connected: Callable[[], Iterable[Any]]) -> None:
        """These nodes are really asked to train, and all from this model if one is given."""
        self.nodes.sending(nodes, connected)
        if model:
            with suppress(ModelError):  # a subclass may send it in a form of its own
                self._adopt(model)

    def merge(self, round: int, replies: Sequence[Reply], accept_failures: bool, secure: bool = False) -> Merged | None:
        """Compute the round, for `finish` to commit. None if nothing can be accepted."""
        if secure:
            check_works_on_a_mean(self.strategy)
        nodes, privacy, fixed_size = self.nodes, self.strategy.privacy, self.strategy.privacy.fixed_size
        if (received := self.received) is not None:
            change = "The subclass changed the replies before private_mean got them"
            privacy.is_voided_by(change, lambda: _contents(received) != _contents(replies), self.keeps_privacy)
        named = nodes.named(replies, self.strategy, self._just_loaded)
        drawn, self._proposal = nodes.secret and self._proposal is None, None  # sampling lowers ε for one release only
        if not accept_failures and any(reply.failed for reply in replies):
            faults = {str(reply.node or "a client"): str(reply.fault) for reply in replies if reply.failed}
            self._cause = f"accept_failures is False.{describe(faults)}"
            return None
        answered, rejected = {name for name, _ in named}, {name: reply.fault for name, reply in named if reply.fault}
        models = decoded(named, self.server.layout if self.server else None, rejected, secure)
        if self.server is None and models:
            self._guess([model for _, _, model in models])
            self.catch_up(round - 1)
        invited = nodes.invited(answered, fixed_size)
        rejected |= nodes.silent(answered, replies)
        if self.server is None or not (models or (fixed_size and (invited or nodes.secret))):
            self._cause = (
                f"No update arrived that can be used.{describe(rejected)}" if rejected else "No reply arrived."
            )
            return None
        self._warn_of_plain_clients([name for name, reply, _ in models if protocol.STEPS not in reply.notes])
        known = False
        try:
            if not drawn:
                self.server.invite(invited, nodes.names.of(nodes.connected or ()).values())
            known = True
            updates = [self._update(*model) for model in models]
            if secure:
                updates = secure_sum.as_updates(self.server, updates, named, invited)
            self._proposal = self.server.propose(updates, rejected)
        except RoundError as error:
            # Scores that match no name are the user's mistake, unless a silent client may yet bring the name.
            if isinstance(error, BudgetError) or (not known and nodes.names.heard(nodes.asked or ())):
                raise
            self._cause = str(error)
            return None
        return self._merged(self._proposal, {name: reply for name, reply, _ in reversed(models)}, bool(invited))

    def _guess(self, models: Sequence[Flat]) -> None:
        """With no global model, the layout that most clients have stands in for it."""
        for step in self.strategy.steps:
            if step.needs_base and type(step) is not FedProx:
                raise lacks_base(step)
        names = self.nodes.names
        self._open(usual_layout(models), guessed=True)
        self.nodes.names = names

    def _update(self, name: str, reply: Reply, model: Flat) -> Update:
        extras = {
            key: reply.notes[note] for key in self.strategy.extras if (note := protocol.PREFIX + key) in reply.notes
        }
        extras |= {"lost_state": True} if self.nodes.controls_stale else {}
        return Update(model, reply.weight, name, reply.metrics, extras=extras)

    def _warn_of_plain_clients(self, names: Sequence[str]) -> None:
        if names and self.strategy.algorithms and not self._warned:
            self._warned = True
            logger.warning(
                "%s must run on the clients, and does nothing on %s unless they do its part themselves; "
                "train with fedmeld.flower.client.Site.",
                listing(step.name for step in self.strategy.algorithms),
                self.strategy.privacy.withhold(listing(names), "plain Flower clients"),
            )

    def _merged(self, proposal: Proposal, replies: Mapping[str, Reply], invited: bool) -> Merged:
        assert self.server
        report, privacy = proposal.report, self.strategy.privacy
        self._proposed = encode(rebuild(proposal.snapshot.form, map(read_whole, proposal.snapshot.tensors)))
        accepted = [replies[name] for name in report.accepted]
        self._cause = f"No update could be used: {min(report.rejected.values())}." if invited and not accepted else None
        counts: dict[str, float] = {"accepted": len(accepted), "rejected": len(report.rejected)}
        figures = privacy.withhold(counts, {"epsilon": self.server.epsilon()})
        return Merged(
            self._proposed, accepted if privacy.releases_metrics else [], figures, privacy.withhold(report.rejected, {})
        )

    def finish(self, model: Blobs | None) -> Blobs | None:
        """End the round with the model that the strategy, or its subclass, hands to Flower. Gives what was saved."""
        asked = self.nodes.asked
        if model is None or (self._proposal is None and model == self.model):
            if self._proposal:
                self._cause = None
            if not self._cause and not self.failures.trained and (asked is None or asked):
                self._cause = "The strategy returned no new model."
            if asked is not None and not asked and not self.nodes.secret:
                self._cause = None  # nobody was asked, as in a run that only evaluates
            self._skip()
            return model
        if self._proposal and self._cause:  # a round of fixed size is released even so
            self.failures.count(self._cause)
        try:
            self._commit(model)
        except ModelError as error:
            self._cause = str(error)
            self._skip()
            return None
        return self.model

    def _commit(self, model: Blobs) -> None:
        proposal, nodes, privacy = self._proposal, self.nodes, self.strategy.privacy
        ours = proposal is not None and model == self._proposed
        if self.server is None:
            self._open(decode(model).container, guessed=True)
        assert self.server
        notes: dict[str, Any] = {"nodes": nodes.names.unsaved} if proposal and nodes.names.unsaved else {}
        notes = privacy.withhold(notes, {})
        suspects = self.server.suspects
        record = self.server.commit(
            proposal, None if ours else decode(model), keeps_privacy=self.keeps_privacy, **notes
        )
        self.model = model if ours else encode(self.server.model)
        if proposal:
            nodes.names.unsaved, nodes.controls_stale = {}, False
        if not (proposal and self._cause) and (not nodes.secret or nodes.asked):
            self.failures = Failures(trained=True)
        if self._guessed and self.checkpoints:
            self.server.save(self.checkpoints, follow=True)
        self._just_loaded, self._advanced, self._guessed = False, True, False
        self._begin_round()
        line = summary(record) if proposal else f"round {self.round}: aggregated by the subclass"
        line = "; ".join(filter(None, (line, privacy.describe(self.server.would_be_epsilon()))))
        (logger.warning if record.get("rejected") else logger.info)(line)
        for line in news(suspects, self.server.suspects):
            logger.warning(line)

    def _skip(self) -> None:
        cause = self._cause
        self._begin_round()
        if cause:
            cause = self.strategy.privacy.withhold(cause, cause.partition(" '")[0].partition(' "')[0])  # no names
            log, model = (logger.warning, "unchanged") if self.failures.trained else (logger.error, "still untrained")
            log("Round %d accepted nothing, and the model is %s. %s", self.round + 1, model, cause)
            self.failures.count(cause)
        if self._guessed:  # no round has confirmed that layout
            self.server, self._guessed = None, False
        if self.server:
            self.server.skip(cause or "Nothing was aggregated.")
            self._advanced = True

    @property
    def releases_metrics(self) -> bool:
        return self.strategy.privacy.releases_metrics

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
