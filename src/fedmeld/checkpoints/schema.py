"""What a run's JSON files must hold. A right checksum says nothing of that."""

from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fedmeld.checkpoints.keep import Keep
from fedmeld.models.containers import CARRIED
from fedmeld.specs.base import Fraction, NotNegative

MOST_ROUNDS = 10**9

_Rounds = Annotated[int, Field(ge=0, le=MOST_ROUNDS)]
_Natural = Annotated[int, Field(ge=0)]
_Pair = Annotated[list[str], Field(min_length=2, max_length=2)]
_Clients = Annotated[int, Field(ge=1, lt=2**63)]
_Cosine = Annotated[float, Field(ge=-1, le=1)]
_Signs = Annotated[
    tuple[NotNegative, NotNegative, _Cosine, _Cosine, _Cosine, Annotated[str, Field(pattern="^[0-9a-f]{16}$")]],
    Field(strict=False),  # JSON has only lists
]


class Schema(BaseModel):
    """Keys that it does not name are let through."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def flaw(cls, content: object) -> str | None:
        """The first thing wrong with the content."""
        try:
            cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            problem = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
            return f"{'.'.join(map(str, first['loc'])) or 'it'!s:.80}: {problem}"
        return None


class _Releases(Schema):
    noise_multiplier: NotNegative
    sampling_rate: Annotated[float, Field(gt=0, le=1)]
    rounds: _Rounds


class _Series(Schema):
    theta: list[Fraction]
    omega: list[Fraction]
    noise_multiplier: NotNegative
    releases: _Rounds
    turns: dict[str, Annotated[list[_Rounds], Field(min_length=2, max_length=2)]]

    @model_validator(mode="after")
    def _does_not_rise(self) -> Self:
        if not 0 < len(self.theta) == len(self.omega) <= 16 or sum(self.omega) > 1:
            raise ValueError("is no matrix of correlated noise")
        return self


class _OfRun(Schema):
    run: str
    ledger: list[_Releases]
    series: _Series | None = None


class LedgerFile(_OfRun):
    folders: list[str]


class RunFile(Schema):
    run: str
    writer: str
    ledger: list[_Releases] = []
    """In format 1."""


class _Settings(Schema, extra="forbid"):
    seed: _Natural
    population: _Clients | None
    min_updates: _Clients
    keep: dict[str, Any] | None

    @model_validator(mode="after")
    def _is_a_keep(self) -> Self:
        with suppress(TypeError):
            Keep(**self.keep or {})
            return self
        raise ValueError("keep has an unknown key")


class _Roles(Schema, extra="forbid"):
    statistics: list[str]
    variances: list[str]
    frozen: list[str]
    local: list[str]
    ties: list[_Pair]
    pairs: list[_Pair]
    about: list[_Pair]


class Metadata(_OfRun):
    round: _Rounds
    time: str
    parameters: _Natural
    strategy: str
    settings: _Settings
    delta: Annotated[float, Field(gt=0, lt=1)] | None
    tensors: list[str]
    buffers: list[str] | None = None
    """In format 1."""
    roles: _Roles | None = None
    container: Any
    checksums: dict[str, int]

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if self.ledger and self.delta is None:
            raise ValueError("has a ledger and no delta")
        if (self.roles is None) == (self.buffers is None):
            raise ValueError("must give its tensors' roles once")
        if self.roles and not {name for pair in self.roles.ties + self.roles.pairs for name in pair} <= set(
            self.tensors
        ):
            raise ValueError("has roles for tensors that it lacks")
        if _leaves(self.container) != len(self.tensors) or len(set(self.tensors)) < len(self.tensors):
            raise ValueError("has a container that does not match its tensors")
        return self


def _leaves(form: Any, depth: int = 0) -> int:
    match form:
        case None | str():
            return 1
        case ["list" | "tuple", None, list(children)] if depth < 64:
            pass
        case [str(kind), None, _] if kind == CARRIED:
            return 0
        case [str(kind), list(keys), list(children)] if depth < 64 and (kind in ("dict", "OrderedDict") or ":" in kind):
            if not len(set(map(as_key, keys))) == len(keys) == len(children):
                raise ValueError("has a container whose keys do not match its tensors")
        case _:
            raise ValueError("has a container of no known form")
    return sum(_leaves(child, depth + 1) for child in children)


def as_key(key: Any, depth: int = 0) -> Any:
    """A dict's key from its JSON, in which a tuple has become a list."""
    if isinstance(key, dict) or depth > 64:
        raise ValueError("has a container with an impossible key")
    return tuple(as_key(part, depth + 1) for part in key) if isinstance(key, list) else key


class RoundRecord(Schema):
    round: Annotated[int, Field(ge=1, le=MOST_ROUNDS)]
    time: str = ""
    metrics: dict[str, float] = {}
    score: float = 0
    evaluation: dict[str, Any] = {}
    skipped: str = ""
    accepted: list[str] = []
    rejected: dict[str, str] = {}
    f: _Natural = 0
    influence: dict[str, Fraction] = {}
    norms: dict[str, NotNegative] = {}
    seconds: NotNegative = 0
    silent: list[str] = []
    signs: dict[str, _Signs] = {}
    lifted: list[str] = []
