"""Computing a server's next round from its updates. The server does not change."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from fedmeld.checkpoints.snapshot import Snapshot
from fedmeld.errors import InvalidValueError, RoundError
from fedmeld.rounds.round import Outcome, describe
from fedmeld.rounds.stream import merge_stream
from fedmeld.server.callables import Callables
from fedmeld.server.intake import Intake
from fedmeld.server.invitation import Invitation
from fedmeld.server.messages import Report, Update, averaged
from fedmeld.server.setup import checked_states, round_after
from fedmeld.steps.base import State


class Attempt:
    def __init__(
        self,
        now: Snapshot,
        invitation: Invitation | None,
        callables: Callables,
        score: float | None,
        on_size: Callable[[float], None],
    ) -> None:
        """`score` is the global model's, if it is known. `on_size` hears the size of a round with no invitation."""
        callables.require(now.strategy)
        self.now, self.invitation, self.on_size = now, invitation, on_size
        self.round = round = round_after(now)
        if invitation:
            round.states, round.expected = invitation.states, invitation.expected
            round.available = len(invitation.available)
        if now.strategy.needs("validate"):
            round.validate = partial(callables.score, now)
            round.own_score = callables.score(now, now.tensors) if score is None else score
        if now.strategy.needs("trusted_update"):
            round.trusted = callables.trusted(now)
        self.intake = Intake(round, invitation and set(invitation.invited))

    def merge(self, updates: Iterable[Update]) -> Outcome:
        if isinstance(updates, Update | Mapping | str) or not isinstance(updates, Iterable):
            raise InvalidValueError(f"A round takes a list of updates, not one {type(updates).__name__}.")
        round, strategy = self.round, self.now.strategy
        if strategy.streams and not isinstance(updates, Sequence):
            outcome = merge_stream(round, self.intake.stream(updates), self._closed)
        else:
            entries = self.intake.collect(updates)
            outcome = round.merge(entries, self._closed(), measure=True)
        if len(outcome.accepted) < (least := self.now.settings.min_updates) and not strategy.privacy:
            raise RoundError(
                f"{len(outcome.accepted)} updates were accepted, and min_updates is {least}.{describe(round.rejected)}"
            )
        return outcome

    def _closed(self) -> int:
        """The round's size, now that all its updates have arrived."""
        if not self.invitation:
            self.round.check_names(list(self.intake.names))
            self.on_size(self.intake.size())
        return self.intake.size()

    def next_states(self, outcome: Outcome) -> list[State]:
        if sampler := self.now.strategy.sampler:
            sampler.observe({name: self.intake.metrics.get(name, {}) for name in outcome.accepted}, outcome.contexts[0])
        return checked_states(self.now.strategy, [context.state for context in outcome.contexts])

    def report(self, outcome: Outcome, score: float | None, timings: dict[str, float]) -> Report:
        intake, privacy, accepted = self.intake, self.now.strategy.privacy, list(outcome.accepted)
        metrics = averaged(intake.metrics, outcome.accepted) if not privacy or privacy.release_metrics else {}
        # Under privacy the true shares would tell whose delta was clipped, and by how much.
        influence = {name: 1 / len(accepted) for name in accepted} if privacy else outcome.influence()
        return Report(
            self.now.round + 1, accepted, dict(sorted((intake.repeated | intake.rejected).items())), influence,
            {} if privacy else outcome.norms, outcome.f, metrics, score, timings,
        )  # fmt: skip
