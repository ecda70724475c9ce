"""Who is suspect, why, and since which round. It follows from the history alone, a record at a time.

Each kind of misconduct has a running score for each client, which rises in a round that shows it and falls, but not
below zero, in one that does not. The round in which it last left zero is when the misconduct began. Page, 1954.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fedmeld.errors import printable
from fedmeld.round.marks import Crowd, Habits, Mark
from fedmeld.round.signs import Signs
from fedmeld.steps.ban import BANNED

_NAMED, _STRONG = 3.0, 5.0
"""The scores at which a client is named, and at which `ban` acts."""
_UNLIKELY = math.log(1e-5)
_MOST_CLIENTS = 20_000
_CHECKS_OF_FORMAT_1 = ("tensor ", "its weight", "its values", "its tensor", "it lacks", "it has ")


@dataclass(frozen=True)
class Suspect:
    """The evidence against one client."""

    kind: str
    """One of "long", "idle", "reversed", "turned", "random", "flawed" and "silent"."""
    reason: str
    since: int
    """The round in which this began."""
    banned: int | None = None
    """The first round that `ban` left it out of, if there is one."""

    def __str__(self) -> str:
        ban = f"; banned from round {self.banned}" if self.banned else ""
        return f"since round {self.since}, {self.reason}{ban}"


@dataclass(slots=True)
class _Score:
    since: int
    points: float = 0
    own_points: float = 0

    def fade(self, points: float) -> None:
        self.points, self.own_points = max(self.points - points, 0), max(self.own_points - points, 0)


@dataclass(slots=True)
class _Client:
    scores: dict[str, _Score] = field(default_factory=dict)
    replies: int = 0
    """In a row."""
    silent_since: int = 0
    log_chance: float = 0
    """Of so long a silence, at the rate at which the others miss rounds."""
    habits: Habits = field(default_factory=Habits)


class Evidence:
    def __init__(self, history: Iterable[Mapping[str, Any]] = ()) -> None:
        self.suspects: dict[str, Suspect] = {}
        self.convicted: dict[str, str] = {}
        """Those whom `ban` leaves out, with why."""
        self._clients: dict[str, _Client] = {}
        self._regulars: set[str] = set()
        self._round = self._most_present = 0
        self._missed = self._due = self._longest_median = 0.0
        for record in history:
            self.add(record)

    def add(self, record: Mapping[str, Any]) -> None:
        """Take in the next round, or the last one again with more notes."""
        if record["round"] > self._round and "accepted" in record and "skipped" not in record:
            self._round = record["round"]
            rejected, silent = record.get("rejected", {}), record.get("silent")
            signs = _signs_in(record)
            present = {*record["accepted"], *signs, *rejected}.difference(silent or ())
            for name in sorted(present):  # to the end, so that the longest unseen come first
                self._clients[name] = self._clients.pop(name) if name in self._clients else _Client()
            self._weigh_silence(present, silent, rejected)
            self._weigh_rejections(rejected, present, signs, "signs" in record)
            self._weigh_updates(signs, rejected)
            while len(self._clients) > max(_MOST_CLIENTS, len(present)):
                self._regulars.discard(oldest := next(iter(self._clients)))
                del self._clients[oldest]
        for name in record.get("lifted", ()):
            self.suspects.pop(name, None)
            self.convicted.pop(name, None)
            self._clients.pop(name, None)
            self._regulars.discard(name)

    def _weigh_silence(self, present: set[str], silent: list[str] | None, rejected: Mapping[str, str]) -> None:
        self._most_present = max(self._most_present, len(present))
        if silent is None:  # nobody was invited by name, so a regular is missed, unless another took its place
            missing = self._regulars - present if len(present) < self._most_present else set()
            missed, due = len(self._clients) - len(present), len(self._clients)
        else:
            missing, missed, due = set(silent), len(silent), len(silent) + len(present)
        self._missed, self._due = 0.8 * self._missed + missed, 0.8 * self._due + due
        chance = max(missed / (due or 1), self._missed / (self._due or 1), 0.02)
        for name in sorted(missing):
            client = self._clients.setdefault(name, _Client())
            client.replies, client.silent_since = 0, client.silent_since or self._round
            client.log_chance += math.log(chance)
            if client.log_chance < _UNLIKELY and name not in self.suspects:
                cause = f": {rejected[name]}" if name in rejected else ""
                self.suspects[name] = Suspect("silent", f"it has sent no update{cause}", client.silent_since)
        for name in present:
            client = self._clients[name]
            client.replies, client.silent_since, client.log_chance = client.replies + 1, 0, 0
            if client.replies == 3:
                self._regulars.add(name)
            if name in self.suspects and self.suspects[name].kind == "silent":
                del self.suspects[name]

    def _weigh_rejections(
        self, rejected: Mapping[str, str], present: set[str], signs: Mapping[str, Signs], all_measured: bool
    ) -> None:
        for name, reason in rejected.items():
            if reason.startswith(BANNED) and name in self.suspects and not self.suspects[name].banned:
                self.suspects[name] = replace(self.suspects[name], banned=self._round)
            # An update that was measured passed every check, so a step left it out. That is no evidence.
            failed = name not in signs if all_measured else reason.startswith(_CHECKS_OF_FORMAT_1)
            if failed and name in present and not _is_ambiguous(reason):
                self._score(name, "flawed", Mark(1, f"its updates are rejected: {reason}"))

    def _weigh_updates(self, signs: Mapping[str, Signs], rejected: Mapping[str, str]) -> None:
        judged = {name: (own, self._clients[name]) for name, own in signs.items() if name not in self.convicted}
        crowd = Crowd.of([(own, client.habits) for own, client in judged.values()], self._longest_median)
        self._longest_median = crowd.longest if crowd else self._longest_median
        for name, (own, client) in judged.items():
            marks = client.habits.marks(own, crowd) if crowd else {}
            for kind in [kind for kind in client.scores if kind not in marks]:
                client.scores[kind].fade(0.25 if kind == "flawed" else 1)
                if not client.scores[kind].points:
                    del client.scores[kind]
            for kind, mark in marks.items():
                self._score(name, kind, mark._replace(own_doing=False) if _is_ambiguous(rejected.get(name)) else mark)

    def _score(self, name: str, kind: str, mark: Mark) -> None:
        score = self._clients[name].scores.setdefault(kind, _Score(self._round))
        if mark.points <= 0:
            return score.fade(-mark.points)
        score.points = min(score.points + mark.points, 2 * _STRONG)
        score.own_points = min(score.own_points + mark.points * mark.own_doing, score.points)
        # A majority is taken to be honest, so however it came about, a majority is never banned.
        strong = score.own_points >= _STRONG and 2 * (len(self.convicted) + 1) < len(self._clients)
        known = self.suspects.get(name)
        if strong or (score.points >= _NAMED and not known):
            self.suspects[name] = Suspect(kind, mark.reason, min(score.since, known.since if known else self._round))
        if strong:
            self.convicted[name] = str(self.suspects[name])
        return None


def news(before: Mapping[str, Suspect], after: Mapping[str, Suspect]) -> list[str]:
    """Lines for a log, on each client who has been named or banned in between."""
    return [f"suspect {name!r:.80}: {printable(str(now))}" for name, now in after.items() if before.get(name) != now]


def _is_ambiguous(reason: str | None) -> bool:
    """Whether a rejection leaves it open who sent the update."""
    return reason is not None and reason.startswith(("its name is repeated", "it was not invited"))


def _signs_in(record: Mapping[str, Any]) -> dict[str, Signs]:
    """Format 1 has only the norms, and the shares, which may tell the weights."""
    if "signs" in record:
        return {name: Signs(*figures) for name, figures in record["signs"].items()}
    norms, influence = record.get("norms", {}), record.get("influence", {})
    return {name: Signs(norm, max(influence.get(name, 0) * len(norms), 1), 0, 0, 0, "") for name, norm in norms.items()}
