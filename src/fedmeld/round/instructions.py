"""What the server tells a client beside the model, and its form as bytes."""

from dataclasses import dataclass, field

import numpy as np
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load, save

from fedmeld.errors import InvalidValueError
from fedmeld.models.layout import Layout
from fedmeld.steps.base import State
from fedmeld.steps.clients import ClientAlgorithm
from fedmeld.strategy import Strategy

_SETTINGS, _ROLES = "settings.json", "roles.json"
_Settings = tuple[str, int, tuple[str, ...], list[int], list[int]]
_Roles = tuple[list[int], dict[int, int]]


@dataclass(frozen=True, eq=False)
class Instructions:
    """Give these to `Client`. To cross a network, send `bytes(instructions)`: it holds no pickle."""

    algorithms: tuple[ClientAlgorithm, ...]
    round: int
    """The rounds finished before this one."""
    names: tuple[str, ...]
    """Those of the model's tensors."""
    trained: list[int]
    """The tensors that make up the strategy's vector, in its order."""
    local: list[int]
    """The tensors that stay on the client."""
    arrays: State = field(default_factory=dict)
    """What the algorithms' server halves have to say, such as SCAFFOLD's control."""
    frozen: list[int] = field(default_factory=list)
    """The tensors that are neither trained nor sent."""
    ties: dict[int, int] = field(default_factory=dict)
    """Each further name of a tensor, with its first. Only the first is in the lists above."""

    @classmethod
    def of(cls, strategy: Strategy, layout: Layout, round: int, arrays: State) -> "Instructions":
        trained, local = list(layout.trained.indices), list(layout.local.indices)
        return cls(strategy.algorithms, round, layout.names, trained, local, arrays, layout.frozen.indices, layout.ties)

    def __bytes__(self) -> bytes:
        text = ", ".join(step.text(defaults=True) for step in self.algorithms)
        settings = TypeAdapter(_Settings).dump_json((text, self.round, self.names, self.trained, self.local))
        roles = TypeAdapter(_Roles).dump_json((self.frozen, self.ties))
        return save(
            self.arrays | {_SETTINGS: np.frombuffer(settings, np.uint8), _ROLES: np.frombuffer(roles, np.uint8)}
        )

    @classmethod
    def from_bytes(cls, content: bytes) -> "Instructions":
        try:
            arrays = load(content)
            text, round, names, trained, local = TypeAdapter(_Settings).validate_json(arrays.pop(_SETTINGS).tobytes())
            frozen, ties = TypeAdapter(_Roles).validate_json(bytes(arrays.pop(_ROLES, b"[[], {}]")))
        except (SafetensorError, KeyError, TypeError, ValidationError):
            raise InvalidValueError("These bytes are damaged, or are not a server's instructions.") from None
        listed, places = [*trained, *local, *frozen, *ties], set(range(len(names)))
        if len(places.intersection(listed)) < len(listed) or not places.difference(ties).issuperset(ties.values()):
            raise InvalidValueError("The instructions name tensors that their model does not have.")
        return cls(Strategy(text).algorithms if text else (), round, names, trained, local, arrays, frozen, ties)
