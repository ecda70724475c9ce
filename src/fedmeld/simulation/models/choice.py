"""From the `model` setting to something that can be trained."""

import pkgutil
import re
from abc import abstractmethod
from importlib.util import find_spec
from typing import Any

from fedmeld.errors import FedmeldError, InvalidValueError
from fedmeld.models.tensors import is_torch
from fedmeld.simulation.federation import Federation
from fedmeld.simulation.models.base import LayoutOf, SimulatedModel
from fedmeld.simulation.models.network import Network
from fedmeld.simulation.setup import Setup
from fedmeld.specs.base import Count, Family, Spec
from fedmeld.specs.text import one

FACTORY = re.compile(r"([\w.]+):[\w.]+")
MOST_PARAMETERS = 1_000_000_000


class Architecture(Spec):
    family = Family("model", "mlp(hidden=[64])")

    @abstractmethod
    def build(self, data: Federation, layout_of: LayoutOf, setup: Setup) -> SimulatedModel: ...


class MLP(Architecture):
    """Linear layers with ReLU between them. Needs no torch."""

    hidden: tuple[Count, ...] | Count = (64,)

    def build(self, data: Federation, layout_of: LayoutOf, setup: Setup) -> SimulatedModel:
        hidden = (self.hidden,) if isinstance(self.hidden, int) else self.hidden
        if setup.loss or setup.device != "cpu" or callable(setup.optimizer):
            raise InvalidValueError("A loss, a device or a torch optimiser needs a torch module as the model.")
        if sum(a * b for a, b in zip((data.features[0].size, *hidden), hidden, strict=False)) > MOST_PARAMETERS:
            raise InvalidValueError(f"{self} has more than the limit of {MOST_PARAMETERS:,} parameters.")
        return Network(hidden, data, layout_of, setup.seed)


class Linear(Architecture):
    """Softmax or linear regression. Needs no torch."""

    def build(self, data: Federation, layout_of: LayoutOf, setup: Setup) -> SimulatedModel:
        return MLP(hidden=()).build(data, layout_of, setup)


class CNN(Architecture):
    """Two 5 × 5 convolutions of 6 and 16 channels, each pooled, then layers of 120 and 84. Needs torch."""

    def build(self, data: Federation, layout_of: LayoutOf, setup: Setup) -> SimulatedModel:
        if not find_spec("torch"):
            raise FedmeldError("cnn needs PyTorch: pip install torch")
        from fedmeld.simulation.models.module import small_cnn

        shape = data.image or data.features.shape[1:]
        return _from_factory(lambda: small_cnn(shape, len(data.classes) or 1), data, layout_of, setup)


def resolved(model: Any) -> Any:
    """A built-in architecture, a factory, or a model."""
    if not isinstance(model, str):
        return model
    if not FACTORY.fullmatch(model):
        return one(model, Architecture)
    try:
        return pkgutil.resolve_name(model)
    except (ImportError, AttributeError, ValueError) as error:
        raise InvalidValueError(f"Cannot find the model {model!r}: {error}.") from error


def simulated_model(setup: Setup, data: Federation, layout_of: LayoutOf) -> SimulatedModel:
    model = resolved(setup.model)
    if isinstance(model, Architecture):
        return model.build(data, layout_of, setup)
    if callable(model):
        return _from_factory(model, data, layout_of, setup)
    if not (setup.train and setup.evaluate):
        raise InvalidValueError(
            "model must be linear, mlp, cnn, or a torch module or its factory. Plain arrays need train= and evaluate=."
        )
    return SimulatedModel(model, layout_of, data.features)


def _from_factory(factory: Any, data: Federation, layout_of: LayoutOf, setup: Setup) -> SimulatedModel:
    if not find_spec("torch"):
        raise FedmeldError("A model's factory needs PyTorch: pip install torch")
    from fedmeld.simulation.models.module import Module, built

    module = built(factory, data, setup.seed)
    if not is_torch(module, "Module"):
        raise InvalidValueError(f"The model's factory must return a torch module, not a {type(module).__name__}.")
    return Module(module, data, layout_of, setup)
