"""How much a client trains in a round, and with which optimiser."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from fedmeld.specs.base import Beta, Count, NotNegative, Positive, Validated


def _optimizer(value: Any) -> Any:
    if isinstance(value, str) and value.lower() in ("sgd", "adam"):
        return value.lower()
    if callable(value):
        return value
    raise ValueError("should be 'sgd', 'adam', or a function from parameters to a torch optimiser")


class Plan(Validated):
    name = "Local training"

    epochs: Count = Field(default=1, description="Passes over its own rows that a client makes in a round.")
    local_steps: Count | None = Field(default=None, description="Batches in a round, in place of epochs.")
    lr: Positive = Field(default=0.05, description="The clients' learning rate.")
    momentum: Beta = Field(default=0.0, description="The momentum of local SGD. It starts at zero each round.")
    weight_decay: NotNegative = Field(default=0.0, description="The L2 penalty in local training.")
    optimizer: Annotated[Any, AfterValidator(_optimizer)] = Field(default="sgd", description="sgd or adam.")
