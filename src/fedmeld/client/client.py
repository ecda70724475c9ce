"""`Client`: one real device's half of a strategy."""

import os
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, Self

import numpy as np

from fedmeld.client.learner import Batch, Feed, FunctionLearner, Learner
from fedmeld.client.loop import Clients
from fedmeld.client.packing import Packing
from fedmeld.client.plan import Plan
from fedmeld.errors import InvalidValueError, MismatchError, ModelError
from fedmeld.files.models import load_flat, read_model, write_model
from fedmeld.models.containers import SINGLE, Flat, Model, form_of, positions, rebuild
from fedmeld.models.layout import Layout
from fedmeld.models.roles import Declared, roles_of
from fedmeld.models.tensors import Array, is_torch
from fedmeld.round.instructions import Instructions
from fedmeld.round.update import Update
from fedmeld.steps.base import State
from fedmeld.steps.clients import Trained
from fedmeld.strategy import Strategy, StrategyLike

type Told = Instructions | bytes | StrategyLike | None
"""A server's instructions. Unless the strategy has SCAFFOLD, the strategy itself will do."""


@dataclass
class Reply:
    """Holds the update once the `with` block of `Client.correcting` has ended."""

    update: Update


class Client:
    """Runs a strategy's client algorithms on one device, and keeps their state between rounds.

    Args:
        name: Goes into its updates.
        state: The `state` of an earlier client, which is a dict of NumPy arrays.
    """

    def __init__(self, name: str | None = None, state: State | None = None) -> None:
        self.name, self.state = name, dict(state or {})

    def fit(
        self,
        model: Model,
        batches: Iterable[Any],
        instructions: Told = None,
        *,
        loss: Callable[[Any, Any], Any] | None = None,
        gradient: Callable[[Model, Any], Model] | None = None,
        weight: float | None = None,
        **training: Any,
    ) -> Update:
        """Train from the global model for one round, and give the update to send.

        Args:
            model: A torch module that holds the global model, and is trained in place. Or, with
                `gradient`, the global model as arrays, which are left as they are.
            batches: A data loader or list, gone through once an epoch. A module takes (inputs, targets).
            instructions: From `server.instructions(name)`, or their bytes, or the strategy.
            loss: `loss(outputs, targets)`. By default cross-entropy, or squared error for float targets.
            gradient: `gradient(model, batch)`, which returns arrays like the model's.
            weight: By default the loader's number of rows.
            training: epochs, local_steps, lr, momentum, weight_decay and optimizer, as in `simulate`.
        """
        feed = _Loader(batches, pairs=gradient is None)
        block, names = self._block(model, feed, instructions, Plan(**training), loss, gradient)
        with _training_mode(model), np.errstate(all="ignore"):
            trained = block.run()
        return self._reply(model, block, names, trained, feed.rows() if weight is None else weight)

    @contextmanager
    def correcting(self, module: Any, optimizer: Any, instructions: Told = None, *, weight: float) -> Iterator[Reply]:
        """Train in your own loop. Inside the block, each `optimizer.step()` is corrected and counted.

        The module must hold the global model; the client puts its personal layers in. Afterwards, the
        object that `with` gave has the `update` to send.
        """
        from fedmeld.client.own_loop import OwnLoop

        block, names = self._block(module, _Loader((), pairs=True), instructions, Plan())
        loop, reply = OwnLoop(block, optimizer), Reply.__new__(Reply)
        _into(module, block.packing, block.start[0])
        with loop.hooked():
            yield reply
        reply.update = self._reply(module, block, names, block.finish(loop.trained()), weight)

    def personalise(
        self,
        model: Model,
        batches: Iterable[Any] = (),
        instructions: Told = None,
        *,
        loss: Callable[[Any, Any], Any] | None = None,
        gradient: Callable[[Model, Any], Model] | None = None,
        **training: Any,
    ) -> Model:
        """This client's own model, made from the global one. Arguments are as for `fit`.

        A module is changed in place and returned. `FineTune` and `PerFedAvg` need the training batches.
        """
        feed = _Loader(batches, pairs=gradient is None)
        block, _ = self._block(model, feed, instructions, Plan(**training), loss, gradient)
        with _training_mode(model), np.errstate(all="ignore"):
            return _into(model, block.packing, block.personal_models()[0])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the name and state to a .safetensors file, atomically."""
        name = np.frombuffer((self.name or "").encode(), np.uint8)
        with _about(path):
            write_model(Path(path), self.state | {"name": name})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        with _about(path):
            arrays = read_model(path)
            if not isinstance(arrays, dict) or "name" not in arrays:
                raise ModelError("it was not written by Client.save")
        name = arrays.pop("name").tobytes().decode()
        return cls(name or None, {key: np.array(array) for key, array in arrays.items()})

    def _block(
        self,
        model: Model,
        feed: "_Loader",
        given: Told,
        plan: Plan,
        loss: Callable[[Any, Any], Any] | None = None,
        gradient: Callable[[Model, Any], Model] | None = None,
    ) -> tuple[Clients, tuple[str, ...]]:
        """This client as a block of one, and what the server calls each of its tensors."""
        flat = load_flat(model)
        told = _paired(_instructions(given, flat), flat)
        packing = Packing(flat, told.trained, told.local)
        learner: Learner
        if is_torch(model, "Module") and gradient is None:
            from fedmeld.client.torch_learner import TorchLearner

            learner = TorchLearner(model, packing, loss)
        else:
            learner = FunctionLearner(
                gradient or _no_gradient, form_of(flat.container), Layout.of(flat, roles_of(flat, Declared())), packing
            )
        # The state is a copy until the round has succeeded.
        states, arrays = [dict(self.state)], [told.arrays]
        block = Clients(learner, feed, plan, told.algorithms, packing.pack(flat.tensors), told.round, states, arrays)
        return block, told.names

    def _reply(self, model: Model, block: Clients, names: tuple[str, ...], trained: Trained, weight: float) -> Update:
        update, packing = block.update(trained, 0, self.name, weight), block.packing
        self.state, sent = block.states[0], update.model.tensors
        if is_torch(model, "Module"):
            _into(model, packing, trained.w[0])
        if names == SINGLE:
            return replace(update, model=sent[0])
        if names == positions(len(names)):
            return replace(update, model=sent)
        return replace(update, model={names[index]: tensor for index, tensor in zip(packing.sent, sent, strict=True)})


def _instructions(given: Told, model: Flat) -> Instructions:
    if isinstance(given, Instructions | bytes):
        return given if isinstance(given, Instructions) else Instructions.from_bytes(given)
    strategy = Strategy.of(given or "mean")
    return Instructions.of(strategy, strategy.layout(model), 0, {})


def _paired(told: Instructions, model: Flat) -> Instructions:
    """The instructions in this model's order. Tensors pair by name, or by place if either side has no names."""
    if set(told.names) == set(model.names):
        places = {name: place for place, name in enumerate(model.names)}
        trained, local = ([places[told.names[index]] for index in part] for part in (told.trained, told.local))
        return replace(told, names=model.names, trained=trained, local=local)
    if len(told.names) != len(model.names) or positions(len(model.names)) not in (told.names, model.names):
        odd = sorted(set(told.names).symmetric_difference(model.names))[0]
        raise MismatchError(
            f"The client's model has {len(model.names)} tensors and the server's {len(told.names)}; "
            f"only one has {odd!r}."
        )
    return told


def _into(model: Model, packing: Packing, vector: Array) -> Model:
    """The vector in a container like the model. A module is itself that container."""
    tensors = packing.tensors(vector.copy())
    if not is_torch(model, "Module"):
        return rebuild(form_of(load_flat(model).container), tensors)
    model.load_state_dict(rebuild(form_of(model.state_dict()), tensors, "cpu"))
    return model


def _no_gradient(model: Model, batch: Any) -> Model:
    raise InvalidValueError("Training needs a torch module, or gradient=function(model, batch).")


def _training_mode(model: Model) -> Any:
    """A module left in evaluation mode trains as usual. Layers that the user froze in a training one stay frozen."""
    if not is_torch(model, "Module") or model.training:
        return nullcontext()
    from fedmeld.client.torch_learner import mode

    return mode(model, training=True)


@contextmanager
def _about(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"Client state {str(path)!r}: {error}.") from error


class _Loader(Feed):
    """The user's batches, as a block of one."""

    def __init__(self, source: Iterable[Any], pairs: bool) -> None:
        self.source = list(source) if isinstance(source, Iterator) else source  # it must last for every epoch
        self.pairs, self.epoch_rows = pairs, 0
        self.others = islice(self._epochs(None), 1, None)  # one ahead, in case the loader does not shuffle

    def batches(self, plan: Plan) -> tuple[Array, Iterator[Batch]]:
        batches = islice(self._epochs(None), plan.local_steps) if plan.local_steps else self._epochs(plan.epochs)
        return np.zeros(1, np.int64), batches

    def another(self, clients: Array) -> Batch:
        return next(self.others)

    def rows(self) -> int:
        if not self.epoch_rows and isinstance(sampler := getattr(self.source, "sampler", None), Sized):
            return len(sampler)
        return self.epoch_rows or sum(int(batch.counts[0]) for batch in self._epoch())

    def _epochs(self, count: int | None) -> Iterator[Batch]:
        return chain.from_iterable(self._epoch() for _ in (range(count) if count else repeat(0)))

    def _epoch(self) -> Iterator[Batch]:
        rows = 0
        for item in self.source:
            batch = self._batch(item)
            rows += int(batch.counts[0])
            yield batch
        if not rows:
            raise InvalidValueError("There are no batches to train on.")
        self.epoch_rows = rows

    def _batch(self, item: Any) -> Batch:
        if not self.pairs:
            first = item[0] if isinstance(item, list | tuple) and item else item
            return Batch(item, None, np.array([len(first) if np.ndim(first) else 1]), 0)
        if not isinstance(item, list | tuple) or len(item) != 2:
            raise InvalidValueError(
                f"Each batch must be a pair (inputs, targets), not {type(item).__name__}. "
                "For other batches, keep your own loop and use Client.correcting."
            )
        import torch

        return Batch([item[0]], [item[1]], np.array([len(item[1])]), int(torch.randint(2**62, ())))
