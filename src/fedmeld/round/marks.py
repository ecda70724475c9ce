"""What is amiss in one update, beside the rest of its round and the client's own past.

The bounds lie beyond what honest clients showed in simulations with skewed labels and sizes: see docs/suspects.md.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_high
from typing import NamedTuple

from fedmeld.round.signs import Signs, cosine_between

_FEWEST = 3  # for a majority to compare with


class Mark(NamedTuple):
    """What one round adds to a client's score for one kind of misconduct."""

    points: float
    reason: str
    own_doing: bool = False
    """Other clients are unlikely to have brought it about, so it may lead to a ban."""


class Crowd(NamedTuple):
    """The medians of a round."""

    norm: float
    longest: float
    """The highest median norm of the run so far."""
    growth: float
    """The power of its weight with which a client's norm grows: 1 if each takes a step for each batch of its rows."""
    size: int
    agreement: float
    wide_agreement: float
    likeness: float
    steadiness: float

    @staticmethod
    def of(clients: Sequence[tuple[Signs, "Habits"]], longest: float) -> "Crowd | None":
        if len(clients) < _FEWEST:
            return None
        rows = sorted((own.weight, own.norm, *own[2:5], past.repeats(own)) for own, past in clients)
        weights, norms, *angles = zip(*rows, strict=True)
        half, norm, growth = len(rows) // 2, median_high(norms), 0.0
        light, short, heavy, long = map(median_high, (weights[:half], norms[:half], weights[-half:], norms[-half:]))
        if 0 < 1.2 * light < heavy and 0 < short < long:
            growth = min(math.log(long / short) / math.log(min(heavy / light, 1e100)), 1)
        return Crowd(norm, max(norm, longest), growth, len(rows), *map(median_high, angles)) if norm else None


@dataclass(slots=True)
class Habits:
    """What a client's updates were like, in those respects in which they were not marked."""

    norm: float = 0
    length: float = 0
    """Its norm over the median."""
    longest: float = 0
    agreement: float | None = None
    opposed: bool = False
    sketch: str = ""
    steadiness: float = 0
    """The cosine between one of its updates and the next."""
    before_turn: str = ""
    turned_alone: bool = False

    def repeats(self, own: Signs) -> float:
        """The cosine of this update with its last."""
        return cosine_between(own.sketch, self.sketch) if own.sketch and self.sketch else 0

    def marks(self, own: Signs, crowd: Crowd) -> dict[str, Mark]:
        """By kind. The habits then take the update in."""
        length, repeats = min(own.norm / crowd.norm, 1e100), self.repeats(own)
        found = {"long": self._long(own, length, crowd), "idle": self._idle(own, length)}
        if not (found["long"] or found["idle"]):
            rate = 0.3 if self.norm else 1
            self.norm += rate * (own.norm - self.norm)
            self.length += rate * (length - self.length)
            self.longest = max(self.longest, own.norm)
        if own.sketch and not found["idle"]:
            found["reversed"] = self._reversed(own, crowd)
            found["turned"] = self._turned(own, length, repeats, crowd)
            found["random"] = _random(own, repeats, crowd)
            self.sketch = own.sketch
            self.steadiness += 0.3 * (repeats - self.steadiness)
        return {kind: mark for kind, mark in found.items() if mark}

    def _long(self, own: Signs, length: float, crowd: Crowd) -> Mark | None:
        """An honest update comes to look long as the others shrink, so it must also be long by an earlier measure."""
        due = min(max(own.weight**crowd.growth, own.weight / 2, 0.2), 30)  # a site with more rows may take more steps
        excess = own.norm / crowd.longest / due
        if self.length:
            jump = min(own.norm / self.norm, length / self.length) if length > 1 else 0
            times, blatant = max(jump / 3, excess / 10), length > 5 * max(due, 1) and own.norm > 2 * self.longest
        else:
            times, blatant = excess / 3, excess * min(due, 1) > 5
        if times <= 1:
            return None
        return Mark(min(math.log2(times), 2.5), f"its updates are {length:.3g} times as long as the median", blatant)

    def _idle(self, own: Signs, length: float) -> Mark | None:
        """Only from the start or all at once, since a client whose rows the model fits also fades out."""
        if length >= 0.01 * (min(self.length / 10, 1) if self.length else min(own.weight, 1) ** 2):
            return None
        return Mark(0.5, f"it hardly changes the model: its updates are {length:.2g} times as long as the median")

    def _reversed(self, own: Signs, crowd: Crowd) -> Mark | None:
        """Only from the start or all at once, since an honest minority drifts into opposition as the model settles."""
        usual, cosine, mark = self.agreement, own.agreement, None
        if cosine < -0.5 and (usual is None or self.opposed or cosine < usual - 0.5 or 1 + cosine < (1 + usual) / 3):
            reason = f"its updates point against the others', at a cosine of {cosine:.2f}"
            if crowd.agreement > 0.5 and max(cosine, own.wide_agreement) < -0.5:
                mark = Mark(1, reason, own_doing=True)
            elif crowd.agreement < -0.5 and own.wide_agreement > crowd.wide_agreement - 0.6:
                pass  # once the model has settled, the deltas sum to zero, and so each opposes the rest
            elif cosine < -0.8 and own.wide_agreement < -0.35:
                # A site that outweighs the rest balances them on its own.
                mark = Mark(min((-0.8 - cosine) / 0.15, 1), reason, own_doing=own.weight < max(crowd.size / 3, 2))
            elif cosine < -0.8:  # a few others decide the sum, and may be framing it
                mark = Mark(0.75 if cosine < -0.95 and own.wide_agreement < -0.05 else -0.25, reason)
        self.opposed = bool(mark)
        if not mark:
            self.agreement = cosine if usual is None else usual + 0.2 * (cosine - usual)
        return mark

    def _turned(self, own: Signs, length: float, repeats: float, crowd: Crowd) -> Mark | None:
        """A steady client swings round and stays so, while most go on as they were."""
        if not self.before_turn and repeats < -0.4 and min(self.steadiness, crowd.steadiness) > 0.4:
            self.before_turn, self.turned_alone = (
                self.sketch,
                crowd.steadiness > 0.7 and repeats < -0.6 and length > 0.2,
            )
        elif not self.before_turn or cosine_between(own.sketch, self.before_turn) > -0.3:
            self.before_turn = ""
            return None
        return Mark(1, "its updates point against its own earlier ones", self.turned_alone)


def _random(own: Signs, repeats: float, crowd: Crowd) -> Mark | None:
    """A site with data of its own kind may be like no other, but it is like itself."""
    if crowd.likeness < 0.25 or own.likeness > crowd.likeness / 3 or repeats > 0.5:
        return None
    points = min(1.25 - 6 * own.likeness / crowd.likeness, 0.75)
    return Mark(points, "its updates resemble neither the others' nor its own earlier ones", own_doing=True)
