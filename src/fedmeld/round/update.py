"""What a client sends back, and its form as bytes."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from fedmeld.errors import InvalidValueError, ModelError
from fedmeld.files.formats import safetensors
from fedmeld.files.models import load_flat
from fedmeld.models.adapters import about
from fedmeld.models.containers import SINGLE, Model, positions
from fedmeld.models.tensors import Tensor, memory_of
from fedmeld.round.metrics import numeric

type Wire = bytes | bytearray | memoryview

_KEY = "fedmeld.update"
_OWN_EXTRAS = "steps", "lr", "lost_state"


class _Claims(BaseModel):
    """All of an update on the wire but its numbers."""

    model_config = ConfigDict(strict=True, defer_build=True, ser_json_inf_nan="constants")

    is_delta: bool
    weight: float
    client: str | None
    round: int | None
    metrics: dict[str, float]
    extras: dict[str, float]
    unchanged: tuple[str, ...]
    about: dict[str, str]
    names: tuple[str, ...]
    places: tuple[int, ...]
    """Which of the stored tensors each name has. A tied one is stored once."""


@dataclass(eq=False)
class Update:
    """One client's reply. To cross a network, send `bytes(update)`: it holds no pickle, and `Server.step` takes it."""

    model: Model = None
    """The client's model after training."""
    weight: float = 1.0
    """Usually its number of examples."""
    client: str | None = None
    metrics: Mapping[str, Any] | None = None
    """Numbers to average by weight. Anything else is ignored."""
    steps: float | None = None
    """The local steps taken, for SCAFFOLD and FedNova. Under momentum β, Σ (1 − βᵏ)/(1 − β) over them."""
    lr: float | None = None
    """The local rate, or its mean over the steps, for SCAFFOLD."""
    lost_state: bool = False
    """Set by a `Client` that no longer has the state which the server counts on."""
    _: KW_ONLY
    delta: Model = None
    """In place of `model`: the trained model less the one that the client downloaded."""
    round: int | None = None
    """`server.round` at the download. An update from another round is rejected."""
    extras: Mapping[str, float] | None = None
    """Further numbers, by name, for steps that declare them."""
    unchanged: tuple[str, ...] = ()
    """The names of tensors that the client did not train and left out. The server's own stand in for them."""
    about: Mapping[str, str] | None = None
    """What `Client` knows of the model that must agree with the server's, such as an adapter's base model."""

    def __post_init__(self) -> None:
        if self.model is not None and self.delta is not None:
            raise InvalidValueError("An Update holds a model or a delta, not both.")

    def all_extras(self) -> dict[str, Any]:
        """`extras` with `steps`, `lr` and `lost_state`, where given."""
        own = {"steps": self.steps, "lr": self.lr, "lost_state": bool(self.lost_state)}
        return {name: value for name, value in own.items() if value is not None} | dict(self.extras or {})

    def __bytes__(self) -> bytes:
        flat, distinct = load_flat(self.model if self.delta is None else self.delta), dict[object, tuple[int, Tensor]]()
        places = [distinct.setdefault((memory_of(t), t.shape, t.dtype), (len(distinct), t))[0] for t in flat.tensors]
        try:
            claims = _Claims(
                is_delta=self.delta is not None, weight=float(self.weight),
                client=None if self.client is None else str(self.client),
                round=None if self.round is None else int(self.round),
                metrics=numeric(self.metrics), extras=numeric(self.all_extras()),
                unchanged=tuple(self.unchanged), about=dict(self.about or about(flat)), names=flat.names,
                places=tuple(places),
            ).model_dump_json()  # fmt: skip
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidValueError(f"An update's weight and round must be numbers: {error!s:.80}") from None
        return safetensors.to_bytes({str(k): tensor for k, tensor in distinct.values()}, {_KEY: claims})

    @classmethod
    def from_bytes(cls, content: Wire) -> Self:
        """The update, with read-only NumPy views of the bytes in a flat dict, a list or one array."""
        try:
            stored, metadata = safetensors.from_bytes(content)
            claims = _Claims.model_validate_json(metadata[_KEY])
            tensors = {name: stored[str(place)] for name, place in zip(claims.names, claims.places, strict=True)}
        except (ModelError, ValidationError, KeyError, ValueError) as error:
            cause = f" ({error})" if isinstance(error, ModelError) else ""
            raise ModelError(f"its bytes are damaged, or are not an update's{cause}") from None
        names, extras = tuple(tensors), dict(claims.extras)
        model = (
            tensors[SINGLE[0]]
            if names == SINGLE
            else list(tensors.values())
            if names == positions(len(names))
            else tensors
        )
        own: dict[str, Any] = {name: extras.pop(name) for name in _OWN_EXTRAS if name in extras}
        own |= {"lost_state": bool(own.get("lost_state")), "delta" if claims.is_delta else "model": model}
        return cls(
            **own,
            extras=extras,
            **claims.model_dump(include={"weight", "client", "metrics", "round", "unchanged", "about"}),
        )
