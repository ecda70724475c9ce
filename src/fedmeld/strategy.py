"""A strategy: which steps a round runs, in which order, and which mixes are invalid."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise, permutations

from fedmeld.errors import StrategyError, listing
from fedmeld.models.containers import Flat
from fedmeld.models.layout import Layout
from fedmeld.models.naming import Patterns, listed
from fedmeld.models.roles import Declared, Roles, doubtful, roles_of
from fedmeld.privacy.mechanism import Privacy
from fedmeld.specs.text import parse
from fedmeld.steps.averages import Additive, Mean
from fedmeld.steps.base import STEPS, Extra, Filter, Optimizer, Rule, Sampler, Step
from fedmeld.steps.clients import ClientAlgorithm
from fedmeld.steps.sampling import Poisson

SLOTS: dict[type[Step], str] = {
    Sampler: "sampler",
    ClientAlgorithm: "client algorithm",
    Filter: "filter",
    Rule: "rule",
    Optimizer: "optimiser",
}
"""The kinds of step, in the order in which they run."""

_FORMERLY = {
    "screened_mean": "arc, caf",
    "anchored_mean": "fltrust",
    "multi_krum": "multi_krum(f=0)",
    "bulyan": "bulyan(f=0)",
}
"""What the first release stored for `robust` and `few_sites`, and for Flower's `MultiKrum()` and `Bulyan()`."""

type StrategyLike = Strategy | Step | str


def _slot(step: Step) -> int:
    return next(position for position, kind in enumerate(SLOTS) if isinstance(step, kind))


class Strategy:
    """At most one sampler, any client algorithms, any filters, one rule and at most one optimiser, in that order.

    Each argument is a step, a strategy or the text of either. The rule is `Mean` if none is given.
    """

    __slots__ = (
        "_hash",
        "algorithms",
        "defends",
        "extras",
        "filters",
        "optimizer",
        "privacy",
        "rule",
        "sampler",
        "steps",
    )

    steps: tuple[Step, ...]
    sampler: Sampler | None
    algorithms: tuple[ClientAlgorithm, ...]
    filters: tuple[Filter, ...]
    rule: Rule
    optimizer: Optimizer | None
    privacy: Privacy
    extras: Mapping[str, Extra]
    """What its steps need from each update beside the model."""
    defends: bool
    _hash: int

    def __init__(self, *parts: StrategyLike) -> None:
        given = [step for part in parts for step in _steps_of(part)]
        _check_order(given)
        if not any(isinstance(step, Rule) for step in given):
            given = sorted([*given, Mean()], key=_slot)
        steps = tuple(step.beside(given) for step in given)
        derived = {
            "steps": steps,
            "sampler": _first(steps, Sampler),
            "algorithms": tuple(step for step in steps if isinstance(step, ClientAlgorithm)),
            "filters": tuple(step for step in steps if isinstance(step, Filter)),
            "rule": _first(steps, Rule),
            "optimizer": _first(steps, Optimizer),
            "extras": {name: extra for step in steps for name, extra in step.extras.items()},
            "defends": any(step.defence for step in steps),
            "_hash": hash(steps),
        }
        for name, value in derived.items():
            object.__setattr__(self, name, value)
        object.__setattr__(self, "privacy", self.rule.privacy(self.sampling_rate))
        self._check_mix()

    @classmethod
    def parse(cls, text: str) -> "Strategy":
        """The strategy for a text such as `nnm(f=2), trimmed_mean(f=2), adam(lr=0.01)`."""
        return cls(text)

    @staticmethod
    def of(given: StrategyLike) -> "Strategy":
        if isinstance(given, Strategy):
            return given
        return _remembered(given, len(STEPS.definitions)) if isinstance(given, str) else Strategy(given)

    @property
    def sampling_rate(self) -> float:
        return self.sampler.rate if isinstance(self.sampler, Poisson) else 1.0

    @property
    def streams(self) -> bool:
        """Whether it can take updates one at a time, in constant memory."""
        alone = all(step.per_client and not hasattr(step, "f") for step in self.filters)
        return isinstance(self.rule, Additive) and alone and not self.extras

    def layout(self, model: Flat, buffers: Patterns = (), frozen: Patterns = (), trained: Patterns = ()) -> Layout:
        """The model's layout, with the tensors that this strategy leaves on the clients."""
        declared = Declared(*map(listed, (buffers, frozen, trained)))
        roles = roles_of(model, declared, self.local_tensors(model))
        self.check_roles(model, declared, roles)
        return Layout.of(model, roles)

    def check_roles(self, model: Flat, declared: Declared, roles: Roles) -> None:
        """Only an optimiser or noise can take a variance below zero, so other strategies are right either way."""
        if (self.optimizer or self.privacy.delta) and (unsure := doubtful(model, declared, roles)):
            raise StrategyError(
                f"Tensor {listing(unsure)} may be trained, or may be BatchNorm's variance, which '{self}' could make "
                f"negative. Give the means and variances as buffers=[...], or else pass trained={unsure}."
            )

    def check_fits(self, layout: Layout) -> None:
        """Raise if it cannot merge such models rightly."""
        for step in self.algorithms if layout.pairs else ():
            own = {
                name
                for name in ("receive", "tell", "keep")
                if getattr(type(step), name) is not getattr(ClientAlgorithm, name)
            }
            if "receive" in own and len(own) > 1:
                raise StrategyError(
                    f"{step.name} pairs state on the server with state on the clients, and LoRA's factors are trained "
                    "apart but merged as products. Freeze every A, so that the Bs merge as they are, or use fedprox."
                )

    def local_tensors(self, model: Flat) -> frozenset[str]:
        return frozenset[str]().union(*(step.local_tensors(model) for step in self.algorithms))

    def with_settings(self, kind: type[Step], **settings: object) -> "Strategy":
        """The same, but for these settings of any step of that kind."""
        return Strategy(*(step.model_copy(update=settings) if isinstance(step, kind) else step for step in self.steps))

    def continues(self, stored: "Strategy") -> bool:
        """Whether a run stored with those steps is the one meant, though a preset or default has changed since."""
        if self == stored:
            return True
        former = (_FORMERLY.get(str(step), step) for step in self.steps)
        return stored.steps == tuple(step for part in former for step in _steps_of(part))

    def needs(self, callable_name: str) -> Step | None:
        """The first step that relies on this argument of `Server`."""
        return next((step for step in self.steps if step.needs_callable == callable_name), None)

    def text(self, defaults: bool = False) -> str:
        return ", ".join(step.text(defaults) for step in self.steps)

    def _check_mix(self) -> None:
        for step, other in permutations(self.steps, 2):
            if reason := step.objection(other):
                raise StrategyError(f"{step.name} cannot be used with {other.name}: {reason}.")
        for place, algorithm in enumerate(self.algorithms):
            if type(algorithm) in map(type, self.algorithms[:place]):
                raise StrategyError(f"A strategy may have {algorithm.name} only once.")
        grouper = None
        for step in (*self.filters, self.rule):
            if grouper and step.needs_names:
                raise StrategyError(f"{step.name} looks clients up by name, so it cannot follow {grouper.name}.")
            if isinstance(step, Filter) and step.groups_clients:
                grouper = step
        for step in self.filters:
            if step.only_weights and not self.rule.uses_weights():
                remedy = f" Use {self.rule.name}(weighted=True)." if hasattr(self.rule, "weighted") else ""
                raise StrategyError(f"{step.name} only changes weights, which {self.rule.name} ignores.{remedy}")

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A strategy is frozen.")

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.steps

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Strategy) and self.steps == other.steps

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"Strategy({', '.join(map(repr, self.steps))})"


@lru_cache(maxsize=64)
def _remembered(text: str, _defined: int) -> Strategy:
    """Keyed on the registry too, since a step of the user's may be defined again."""
    return Strategy(text)


def _first[Kind: Step](steps: tuple[Step, ...], kind: type[Kind]) -> Kind | None:
    return next((step for step in steps if isinstance(step, kind)), None)


def _steps_of(part: object) -> tuple[Step, ...]:
    if isinstance(part, str):
        return tuple(parse(part, Step))
    if isinstance(part, Strategy):
        return part.steps
    if isinstance(part, Step) and isinstance(part, tuple(SLOTS)):
        return (part,)
    if isinstance(part, type) and issubclass(part, Step):
        raise StrategyError(f"Give an instance, {part.__name__}(), not the class.")
    hint = " Weights go in weights=." if isinstance(part, list | tuple) else ""
    raise StrategyError(f"A strategy is made of steps or their text, not {part!r:.60}.{hint}")


def _check_order(steps: list[Step]) -> None:
    slots = list(SLOTS.values())
    for first, second in pairwise(steps):
        if _slot(first) > _slot(second):
            raise StrategyError(f"{second.name} must come before {first.name}: the order is {', '.join(slots)}.")
        if _slot(first) == _slot(second) and not isinstance(first, Filter | ClientAlgorithm):
            raise StrategyError(f"A strategy has one {slots[_slot(first)]}, not {first.name} and {second.name}.")
