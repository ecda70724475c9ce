"""The kinds of step, and what each is told about a round."""

import math
import numbers
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field, PlainValidator

from fedmeld.cohort.cohort import Cohort
from fedmeld.cohort.passes import Point
from fedmeld.errors import StrategyError
from fedmeld.models.tensors import Array
from fedmeld.privacy.mechanism import NO_PRIVACY, Books, Privacy
from fedmeld.privacy.randomness import cipher_stream
from fedmeld.specs.base import Count, Family, Positive, Spec

State = dict[str, Array]

PRESETS = {"robust": "screened_mean", "few_sites": "anchored_mean", "no_backdoor": "conforming_mean(f=0.3)"}
STEPS = Family("step", "nnm(f=2), median", PRESETS)


def _count_or_share(value: Any) -> int | float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if isinstance(value, numbers.Integral) and int(value) >= 0:
            return int(value)
        if 0 <= float(value) < 0.5:
            return float(str(value))  # keeps a float32 0.29 from becoming 0.28999999
    raise ValueError("should be a count such as 2, or a share below 0.5 such as 0.2")


def _name(value: Any) -> Any:
    return str(value) if isinstance(value, numbers.Integral) else value


Faulty = Annotated[int | float | None, PlainValidator(lambda f: None if f is None else _count_or_share(f))]
"""The type of `f`. A step that has this field reads the count it comes to from `Context.f`."""
ClientName = Annotated[str, BeforeValidator(_name)]


class Extra(NamedTuple):
    """A number that a step needs from each client, beside its model."""

    least: float = -math.inf
    most: float = math.inf
    default: float | None = None
    """For an update that does not give it. Without one, such an update is rejected."""


@dataclass
class Context:
    """What a step knows of the round beyond the updates."""

    round: int = 0
    """The rounds finished before this one."""
    state: State = field(default_factory=dict)
    """The step's own arrays. Replace entries to change them; they are kept if the round succeeds."""
    f: int = 0
    """The bad clients to withstand."""
    missing: int = 0
    """The clients that are silent or were rejected before this step."""
    expected: float = 0
    """The size of the round as fixed before it: those invited, or their expected number."""
    sampling_rate: float = 1.0
    """The rate of the strategy's Poisson sampler."""
    scores: Mapping[str, float] = field(default_factory=dict)
    """The validation score of each client's model as it was sent."""
    own_score: float = 0.0
    """The validation score of the global model."""
    trusted: Point | None = None
    """The model that the server trained itself."""
    extras: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """Each client's values of the `extras` that the strategy's steps declare."""
    population: int | None = None
    """All the clients that there are, if the server was told."""
    available: int = 0
    """The clients that the round was selected from."""
    defended: bool = False
    """Whether any step of the strategy is a defence."""
    convicted: Mapping[str, str] = field(default_factory=dict)
    """The clients against whom the server holds strong evidence, with what it is."""
    droppable: int = 0
    """If any are convicted, how many updates this step may leave out and still let the round finish."""
    rejected: dict[str, str] = field(default_factory=dict)
    remembers: bool = True
    """Whether the state will be kept. In `aggregate` it is not."""
    seed: tuple[int, ...] = (0,)
    secret: int | None = None
    books: Books | None = None
    """The run's privacy ledger, which only the rule gets."""

    def rng(self) -> np.random.Generator:
        """A generator that depends only on the server's seed, the round and the step's place, or on a secret."""
        return np.random.default_rng(self.seed) if self.secret is None else cipher_stream(self.secret)

    def reject(self, cohort: Cohort, reasons: Mapping[str, str]) -> Cohort:
        """The cohort without these clients, whose reasons go into the round's report."""
        self.rejected.update(reasons)
        return cohort.take([name not in reasons for name in cohort.names]) if reasons else cohort


class Step(Spec):
    """A frozen, typed piece of a strategy. Defining a subclass registers it under its name."""

    family = STEPS
    error = StrategyError

    needs_base: ClassVar[bool] = False
    """It measures or moves deltas, so a global model must exist."""
    needs_names: ClassVar[bool] = False
    """It looks clients up by name, so it cannot follow a step that groups them."""
    needs_callable: ClassVar[str | None] = None
    """The argument of `Server` that it relies on: "validate" or "trusted_update"."""
    defence: ClassVar[bool] = False
    """It guards against bad clients, so buffers take their median."""
    extras: ClassVar[Mapping[str, Extra]] = {}
    """The numbers that it needs from each update, by name. It finds them in `Context.extras`."""

    def objection(self, other: "Step") -> str | None:
        """Why it cannot be in a strategy with that step, if it cannot."""
        return None

    def beside(self, steps: Sequence["Step"]) -> "Step":
        """The form that it takes in a strategy of these steps."""
        return self

    def lost_in_one_merge(self) -> str | None:
        """What of it would do nothing without earlier or later rounds, if anything."""
        return None

    def clients_needed(self, f: int) -> int:
        """The fewest updates with which it withstands f bad ones."""
        return 2 * f + 1

    def check_names(self, names: Sequence[str], state: State) -> None:
        """Raise if the step's settings cannot be meant for these clients."""


class Filter(Step):
    """Changes the cohort before the rule sees it: clips, mixes, reweights or drops updates."""

    defence: ClassVar[bool] = True
    per_client: ClassVar[bool] = False
    """What it does to one update depends on no other. It may then stream, and precede privacy."""
    only_weights: ClassVar[bool] = False
    """It is there to change weights, so the rule must use them."""
    groups_clients: ClassVar[bool] = False

    @abstractmethod
    def apply(self, cohort: Cohort, context: Context) -> Cohort: ...

    def clients_before(self, after: int) -> int:
        """The fewest updates from which it passes on that many."""
        return after


class Rule(Step):
    """Turns the cohort into one delta."""

    defence: ClassVar[bool] = True

    @abstractmethod
    def combine(self, cohort: Cohort, context: Context) -> Point | Array:
        """A point from one of the cohort's methods, or the delta as a plain vector."""

    def uses_weights(self) -> bool:
        """If not, the cohort comes with equal weights. They are self-reported, so defences opt in."""
        return bool(getattr(self, "weighted", not self.defence))

    def privacy(self, sampling_rate: float) -> Privacy:
        """What protects the clients."""
        return NO_PRIVACY

    def withstands(self, count: int, f: int) -> int:
        """How many bad clients it withstands among `count`, when told to allow for f."""
        return f


class Optimizer(Step):
    """Moves the global model, given the rule's delta.

    The rate in round t, counted from 0, is `lr · decay^t`. With `cosine=T` it also falls along half
    a cosine wave, to zero at round T.
    """

    lr: Positive = 1.0
    decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    cosine: Count | None = None

    needs_base: ClassVar[bool] = True
    slots: ClassVar[tuple[str, ...]] = ()
    """The names of its state vectors, which start at zero."""
    elementwise: ClassVar[bool] = False
    """Each coordinate is on its own, so `direction` may be given a slice of them at a time."""

    @abstractmethod
    def direction(self, delta: Array, state: State, round: int) -> Array:
        """The move before the rate is applied. Updates `state`, which holds one vector for each slot."""

    def lost_in_one_merge(self) -> str | None:
        return "its state" if self.slots else "its schedule" if self.decay < 1 or self.cosine else None

    def rate(self, round: int) -> float:
        wave = (1 + math.cos(math.pi * min(round / self.cosine, 1))) / 2 if self.cosine else 1
        return self.lr * self.decay**round * wave


class Sampler(Step):
    """Chooses who is invited to a round."""

    reads_metrics: ClassVar[bool] = False
    """It chooses by what clients report, which privacy forbids."""

    @abstractmethod
    def draw(self, names: Sequence[str], context: Context) -> Sequence[str]:
        """Some of the sorted names. All randomness comes from `context.rng()`."""

    def observe(self, metrics: Mapping[str, Mapping[str, float]], context: Context) -> None:
        """Take note, in `context.state`, of what each accepted client reported."""
