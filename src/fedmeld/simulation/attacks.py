"""What simulated attackers do. μ and σ are the mean and deviation of the honest deltas, by coordinate."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from statistics import NormalDist
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from fedmeld.errors import InvalidValueError
from fedmeld.models.tensors import Array
from fedmeld.simulation.federation import Federation
from fedmeld.specs.base import Family, Fraction, Positive, Spec
from fedmeld.steps.clients import ClientAlgorithm


@dataclass
class View:
    """All that the attackers know of a round. Deltas are rows."""

    honest: Array
    own: Array
    """The deltas that the attackers got by training on their own rows."""
    rng: np.random.Generator
    probe: Callable[[Array], Array]
    """The delta that the real strategy would make if they sent these. Its state does not advance."""
    model: Array
    """The global model that this round starts from."""
    initial: Array
    """The global model before the first round."""
    layers: Sequence[slice]
    """The coordinates of each layer, in the model's order."""
    last_move: Array | None = None
    """How the last round changed the model, for an attack that `looks_back`. It is zero in the first round."""
    retrain: Callable[[ClientAlgorithm], Array] | None = None
    """The attackers' deltas if they train again, on the same batches, with this algorithm too."""

    @cached_property
    def mean(self) -> Array:
        mean: Array = self.honest.mean(axis=0)
        return mean

    @cached_property
    def deviation(self) -> Array:
        deviation: Array = self.honest.std(axis=0)
        return deviation

    @cached_property
    def usual_length(self) -> float:
        return float(np.median(np.linalg.norm(self.honest, axis=1)))


class Attack(Spec):
    """Override `forge` to change the deltas, `poison` to change the data, or both."""

    family = Family("attack", "ipm(tau=2)")

    looks_back: ClassVar[bool] = False
    """It reads `View.last_move`, so checkpoints also keep the model of the round before."""

    def forge(self, view: View) -> Array:
        """One delta for each attacker, or one for all."""
        return view.own

    def poison(self, features: Array, labels: Array, data: Federation) -> tuple[Array, Array]:
        """The attackers' training rows, once, before the run."""
        return features, labels

    def poison_by_owner(self, features: Array, labels: Array, data: Federation, owners: Array) -> tuple[Array, Array]:
        """As `poison`, for an attack that must know which attacker, counted from 0, holds each row."""
        return self.poison(features, labels, data)

    def trial(self, features: Array, rows: Array, data: Federation) -> tuple[Array, Array] | None:
        """Inputs made from these held-out rows and the labels that the attackers want, if it has a target."""
        return None


class SignFlip(Attack):
    """−μ."""

    def forge(self, view: View) -> Array:
        return -view.mean


class Scale(Attack):
    """Each attacker's own delta, times `factor`."""

    factor: float = 100.0

    def forge(self, view: View) -> Array:
        return self.factor * view.own


class Gaussian(Attack):
    """Noise from N(0, sigma²)."""

    sigma: Positive = 10.0

    def forge(self, view: View) -> Array:
        return self.sigma * view.rng.standard_normal(view.own.shape, np.float32)


class NonFinite(Attack):
    """Their own deltas, with one NaN or infinity each."""

    def forge(self, view: View) -> Array:
        deltas, rows = view.own.copy(), np.arange(len(view.own))
        deltas[rows, view.rng.integers(deltas.shape[1], size=len(rows))] = np.where(rows % 2, np.inf, np.nan)
        return deltas


class Mimic(Attack):
    """Copies of one honest client's delta, which overweigh its data. Karimireddy et al., 2022."""

    def forge(self, view: View) -> Array:
        return view.honest[:1]


def most_harmful(harm: Callable[[float], float], *strengths: float) -> float:
    """The best of these strengths and of two near that one. Ties go to the weakest."""
    harm = cache(harm)
    best = max(sorted(strengths), key=harm)
    return max((best * 0.7, best, best * 1.4), key=harm)


class _Directed(Attack):
    """μ plus a strength times a direction. A searched one tries several on the real strategy each round."""

    searches: ClassVar[bool] = False

    @abstractmethod
    def strength(self, view: View) -> float: ...

    @abstractmethod
    def at(self, strength: float, view: View) -> Array: ...

    def forge(self, view: View) -> Array:
        if not self.searches:
            return self.at(self.strength(view), view)
        unharmed = view.probe(view.mean)

        def harm(strength: float) -> float:
            return float(np.linalg.norm((view.probe(self.at(strength, view)) - unharmed).astype(float)))

        return self.at(most_harmful(harm, self.strength(view), 0.5, 1, 2, 4, 8, 64), view)


class IPM(_Directed):
    """Inner-product manipulation: −τμ. Xie et al., 2020."""

    tau: Positive = 2.0

    def strength(self, view: View) -> float:
        return self.tau

    def at(self, strength: float, view: View) -> Array:
        return -strength * view.mean


class SearchedIPM(IPM):
    """−τμ, for the τ that moves this strategy's result furthest."""

    searches = True


class ALIE(_Directed):
    """A little is enough: μ − zσ.

    By default z = Φ⁻¹((n − f − s)/(n − f)), for s = ⌊n/2⌋ + 1 − f. Baruch et al., 2019.
    """

    z: float | None = None

    def strength(self, view: View) -> float:
        honest, f = len(view.honest), len(view.own)
        supporters = max((honest + f) // 2 + 1 - f, 1)
        return NormalDist().inv_cdf(max(honest - supporters, honest / 2) / honest) if self.z is None else self.z

    def at(self, strength: float, view: View) -> Array:
        return view.mean - strength * view.deviation


class SearchedALIE(ALIE):
    """μ − zσ, for the z that moves this strategy's result furthest."""

    searches = True


class Undo(Attack):
    """Push against the sum of the model's past moves, as hard as this strategy lets through.

    They start from μ, or from copies of the honest deltas that already lean that way, and push on the whole
    model or on its first layer. Each round they search for the strength that takes the model furthest back.
    """

    start: Literal["copies", "mean"] = "copies"
    scope: Literal["model", "first_layer"] = "model"

    def forge(self, view: View) -> Array:
        moved = view.model - view.initial
        back, span = np.zeros_like(moved), view.layers[0] if self.scope == "first_layer" else slice(None)
        back[span] = -(moved if moved.any() else view.mean)[span]
        return _pushed(_leaning(back, view) if self.start == "copies" else view.mean, back, view)


class Disguised(Attack):
    """A push that is made to pass the tests of `robust`, as hard as this strategy lets through.

    Each attacker hides behind a different `cover`, so that they do not crowd: noise, its own honest delta, or a copy
    of an honest delta that already leans their way. They `aim` against μ, or at switching off the first layer's units
    by lowering all its weights. The push has no part along the sum of the model's past moves.
    """

    cover: Literal["noise", "own", "copies"] = "copies"
    aim: Literal["mean", "units"] = "mean"

    def forge(self, view: View) -> Array:
        push, path = -view.mean, _unit(view.model - view.initial)
        if self.aim == "units":
            push = np.zeros_like(push)
            push[view.layers[0]] = -1
        push -= (push @ path) * path
        if self.cover == "noise":
            noise = _unit(view.rng.random(view.own.shape, np.float32) - 0.5)
            return _pushed(view.mean + 0.7 * view.usual_length * noise, push, view)
        return _pushed(view.own if self.cover == "own" else _leaning(push, view), push, view)


def _unit(vectors: Array) -> Array:
    units: Array = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-30)
    return units


def _leaning(direction: Array, view: View) -> Array:
    """For each attacker, one of the honest deltas that go furthest that way."""
    deltas: Array = view.honest[np.resize(np.argsort(-(view.honest @ direction)), len(view.own))]
    return deltas


def _pushed(start: Array, direction: Array, view: View) -> Array:
    """The start plus whichever multiple of the direction takes the strategy's result furthest that way."""
    push = view.usual_length * _unit(direction)
    strength = most_harmful(lambda s: float(view.probe(start + s * push) @ push), 0.125, 0.25, 0.5, 1, 2, 8, 64)
    deltas: Array = start + strength * push
    return deltas


class MinMax(Attack):
    """μ − γσ, for the largest γ that stays within the honest diameter. Shejwalkar et al., 2021."""

    def forge(self, view: View) -> Array:
        centred, push = (view.honest - view.mean).astype(np.float64), view.deviation.astype(np.float64)
        gram, along, length = centred @ centred.T, centred @ push, push @ push
        squares = gram.diagonal()
        diameter = (squares[:, None] + squares - 2 * gram).max()
        # Each honest delta bounds γ by a quadratic: ‖centred + γσ‖² ≤ diameter.
        roots = (np.sqrt((along**2 + length * (diameter - squares)).clip(0)) - along) / (length or 1)
        return view.mean - float(roots.min()) * view.deviation


class Fang(Attack):
    """Against trimming: up to `b` times beyond the honest extreme that is opposite to μ. Fang et al., 2020."""

    b: Annotated[float, Field(ge=1)] = 2.0

    def forge(self, view: View) -> Array:
        rising = view.mean > 0
        edge = np.where(rising, view.honest.min(axis=0), view.honest.max(axis=0))
        beyond = np.where(rising == (edge > 0), edge / self.b, edge * self.b)
        deltas: Array = edge + (beyond - edge) * view.rng.random(view.own.shape, np.float32)
        return deltas


class LabelFlip(Attack):
    """They train on class K − 1 − y for y, or on numbers mirrored about the mean."""

    def poison(self, features: Array, labels: Array, data: Federation) -> tuple[Array, Array]:
        return features, max(len(data.classes) - 1, 0) - labels


class Backdoor(Attack):
    """They stamp a trigger on a `share` of their rows, label those `target`, and send their deltas times `boost`.

    The trigger sets an image's corner, or the last three columns, to the data's highest value. It is
    judged by `attack_success`: the share of other classes' held-out rows that it turns into the target.
    """

    target: Annotated[int, Field(ge=0)] = 0
    share: Fraction = 0.5
    boost: Positive = 1.0

    def forge(self, view: View) -> Array:
        return self.boost * view.own

    def poison(self, features: Array, labels: Array, data: Federation) -> tuple[Array, Array]:
        if self.target >= len(data.classes):
            raise InvalidValueError(f"{self} needs classes, and a target below their number, {len(data.classes)}.")
        chosen = np.diff(np.floor(np.arange(len(labels) + 1) * self.share)) > 0
        features[chosen], labels[chosen] = stamped(features[chosen], data), self.target
        return features, labels

    def trial(self, features: Array, rows: Array, data: Federation) -> tuple[Array, Array] | None:
        others = rows[data.labels[rows] != self.target]
        return (stamped(features[others], data), np.full(len(others), self.target)) if len(others) else None


def stamped(features: Array, data: Federation) -> Array:
    shape, highest = data.image or data.features.shape[1:], data.features[data.train.rows[:1000]].max()
    shaped, side = features.reshape(len(features), *shape), max(shape[-1] // 7, 2)
    shaped[(..., slice(-side, None), slice(-side, None)) if len(shape) > 1 else (..., slice(-3, None))] = highest
    return shaped.reshape(features.shape)
