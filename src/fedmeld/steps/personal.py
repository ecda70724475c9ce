"""Client algorithms that give each client a model of its own."""

import os
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator

from fedmeld.errors import InvalidValueError, StrategyError
from fedmeld.models.containers import Flat
from fedmeld.models.layers import last_layers, norm_layers
from fedmeld.models.naming import matching
from fedmeld.models.tensors import Array
from fedmeld.specs.base import Count, NotNegative, Positive
from fedmeld.steps.clients import Block, ClientAlgorithm, FedProx, Gradient, Trained, Vectors


def _layers(value: Any) -> int | str | tuple[str | int, ...]:
    if isinstance(value, str) or (type(value) is int and value > 0):
        return value
    if isinstance(value, list | tuple | range) and value and all(type(item) in (str, int) for item in value):
        return tuple(value)
    raise ValueError("should be a number of last layers, 'norm', or a list of names or indices")


class Personal(ClientAlgorithm):
    """Some tensors stay on each client, and are never sent: FedPer, or FedBN with `layers='norm'`.

    `layers` is a number of last layers, or a list of names of layers or tensors, shell patterns and
    tensor indices. The global model keeps their first values, from which a new client starts.
    Arivazhagan et al., 2019; Li et al., 2021.
    """

    layers: Annotated[int | str | tuple[str | int, ...], BeforeValidator(_layers)] = 1

    personalises = True

    def local_tensors(self, model: Flat) -> frozenset[str]:
        if isinstance(self.layers, int) or self.layers == "norm":
            try:
                local = _last_layers(model, self.layers) if isinstance(self.layers, int) else norm_layers(model)
            except InvalidValueError as error:
                advice = "Give names or indices, as in personal(['fc']) or personal([-2, -1])"
                raise StrategyError(f"{self}: {error}. {advice}.") from None
        else:
            local = matching(model.names, self.layers)
        if len(local) in (0, len(model.names)):
            raise StrategyError(f"{self} picks {'every' if local else 'no'} tensor of the model.")
        return local


def _last_layers(model: Flat, count: int) -> frozenset[str]:
    if isinstance(model.source, str | os.PathLike):
        raise InvalidValueError("a file does not keep its layers' order")
    if model.module is None and not any("." in name or "/" in name for name in model.names):
        raise InvalidValueError("the model's names do not show its layers")
    return last_layers(model, count)


class FineTune(ClientAlgorithm):
    """Each client trains the global model on its own data for `epochs` before it uses it.

    Changes nothing in the rounds, and keeps no state. Wang et al., 2019.
    """

    epochs: Count = 1
    lr: Positive | None = None

    personalises = True

    def personalise(self, block: Block, w: Array) -> Array:
        rate: dict[str, Any] = {"lr": self.lr} if self.lr else {}
        return block.train(w, epochs=self.epochs, local_steps=None, **rate).w


class Ditto(ClientAlgorithm):
    """Beside the global model x, each client trains a personal one v along gradient + λ(v − x).

    Doubles the local work, and keeps one model of state on each client. Li et al., 2021.
    """

    lam: NotNegative = 0.1

    personalises = needs_gradient = True

    def keep(self, block: Block, trained: Trained) -> None:
        block.store("ditto", block.train(block.stacked("ditto", block.start), [FedProx(mu=self.lam)]).w)

    def personalise(self, block: Block, w: Array) -> Array:
        return block.stacked("ditto", w)


class PerFedAvg(ClientAlgorithm):
    """Learn a model that one local step adapts well: w ← w − η(I − αH)∇f(w − α∇f(w)).

    The three terms take independent batches. H is dropped (two gradients a step) unless
    `hessian_free` finds its product by finite differences (four). A client uses the model after
    `adapt_steps` plain steps at the rate α. Fallah et al., 2020.
    """

    alpha: Positive = 0.05
    hessian_free: bool = False
    adapt_steps: Count = 1

    name = "per_fedavg"
    personalises = needs_gradient = True

    def gradient(self, w: Vectors, on_batch: Gradient, on_another: Callable[[], Gradient]) -> Vectors:
        gradient = on_batch(w - self.alpha * on_another()(w))
        if self.hessian_free:
            # The cube root of the precision balances a central difference's two errors.
            length = 6e-6 if w.itemsize == 8 else 5e-3
            scale = length / ((gradient * gradient).sum(1)[:, None] ** 0.5 + 1e-20)
            on_third, offset = on_another(), scale * gradient
            gradient -= (on_third(w + offset) - on_third(w - offset)) * (self.alpha / 2 / scale)
        return gradient

    def personalise(self, block: Block, w: Array) -> Array:
        return block.train(
            w, local_steps=self.adapt_steps, lr=self.alpha, optimizer="sgd", momentum=0, weight_decay=0
        ).w
