"""`Client`: one real device's half of a strategy."""

import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock

from fedmeld.client import ledger
from fedmeld.client.clipper import Clipper
from fedmeld.client.device import Device
from fedmeld.client.learner import Feed, FunctionLearner, Learner
from fedmeld.client.loader import Loader
from fedmeld.client.packing import Packing
from fedmeld.client.pairing import Told, paired
from fedmeld.client.plan import Plan
from fedmeld.client.private import Holder, Private
from fedmeld.client.records import records_of
from fedmeld.errors import InvalidValueError, ModelError, StrategyError
from fedmeld.files.models import load_flat, read_model, write_model
from fedmeld.models.adapters import about
from fedmeld.models.containers import SINGLE, Model, is_keras, positions
from fedmeld.models.tensors import Array, is_torch
from fedmeld.privacy import accounting
from fedmeld.privacy.randomness import cipher_stream
from fedmeld.round.update import Update
from fedmeld.specs.text import one
from fedmeld.steps.base import State
from fedmeld.steps.clients import ClientAlgorithm, Trained
from fedmeld.steps.dp_sgd import DPSGD
from fedmeld.strategy import Strategy

_PRIVACY = "privacy.own"


@dataclass
class Reply:
    """Holds the update once the `with` block of `Client.correcting` has ended."""

    update: Update


class Client:
    """Runs a strategy's client algorithms on one device, and keeps their state between rounds.

    Args:
        name: Goes into its updates.
        state: The `state` of an earlier client, which is a dict of NumPy arrays.
        privacy: This site's own `dp_sgd`, which holds whatever the instructions say. It becomes part of the state.
        file: Where the state lives. It is read if it exists, and written before each update is given out.
    """

    _names_unchanged = True
    """Whether the server fills in the tensors that an update names as unchanged."""

    def __init__(
        self,
        name: str | None = None,
        state: State | None = None,
        *,
        privacy: DPSGD | str | None = None,
        file: str | os.PathLike[str] | None = None,
    ) -> None:
        self._file = None if file is None else Path(file)
        self.name, self.state = name, dict(state or self._saved())
        if any(not key.startswith("privacy.") for key in self.state) and ledger.KEY not in self.state:
            ledger.void(self.state)  # it has trained, under a release that counted nothing
        self._sets_terms = privacy is not None
        if state:
            self._catch_up()
        if privacy is not None:
            self.state[_PRIVACY] = np.frombuffer(one(privacy, DPSGD).text(defaults=True).encode(), np.uint8)

    @property
    def privacy(self) -> DPSGD | None:
        """This site's own demand."""
        return one(self.state[_PRIVACY].tobytes().decode(), DPSGD) if _PRIVACY in self.state else None

    def epsilon(self, delta: float | None = None) -> float:
        """What all rounds so far have spent of any one record's privacy. Infinite once one ran without `dp_sgd`.

        δ is by default that of the site's own `privacy`, or 1e-5.
        """
        self._catch_up()
        default = self.privacy.delta if self.privacy else DPSGD.model_fields["delta"].default
        return accounting.epsilon(ledger.read(self.state), default if delta is None else delta)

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
            batches: A data loader or list, gone through once an epoch. A module takes pairs (inputs,
                targets), or dicts of its keyword arguments, for which it must return its loss.
            instructions: From `server.instructions(name)`, or their bytes, or the strategy.
            loss: `loss(outputs, targets)`. By default cross-entropy, or squared error for float targets.
            gradient: `gradient(model, batch)`, which returns arrays like the model's.
            weight: By default the loader's number of rows.
            training: epochs, local_steps, lr, momentum, weight_decay and optimizer, as in `simulate`.
        """
        feed = Loader(batches, for_module=gradient is None)
        with self._keeping(), _fitting(model), np.errstate(all="ignore"):
            block = self._block(model, feed, instructions, Plan(**training), loss, gradient)
            trained = block.run()
            if weight is None:
                weight = block.feed.holders[0].records.size if isinstance(block.feed, Private) else feed.rows()
            return self._reply(model, block, trained, weight)

    @contextmanager
    def correcting(self, module: Any, optimizer: Any, instructions: Told = None, *, weight: float) -> Iterator[Reply]:
        """Train in your own loop. Inside the block, each `optimizer.step()` is corrected and counted.

        The module must hold the global model; the client puts its personal layers in. Afterwards, the
        object that `with` gave has the `update` to send. It takes Opacus's module and optimiser too, but
        cannot see how their batches were drawn, so `epsilon` becomes infinite.
        """
        from fedmeld.client.own_loop import OwnLoop

        self._catch_up()
        block = self._block(module, None, instructions, Plan())
        loop, reply = OwnLoop(block, optimizer), Reply.__new__(Reply)
        _into(module, block.packing, block.start[0])
        with loop.hooked():
            yield reply
        with self._keeping():
            reply.update = self._reply(module, block, block.finish(loop.trained()), weight)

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
        feed = Loader(batches, for_module=gradient is None)
        block = self._block(model, feed, instructions, Plan(**training), loss, gradient, trains=False)
        with _fitting(model), np.errstate(all="ignore"):
            return _into(model, block.packing, block.personal_models()[0])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the name and state to a .safetensors file, atomically."""
        name = np.frombuffer((self.name or "").encode(), np.uint8)
        with _about(path):
            write_model(Path(path), self.state | {"name": name})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The client that `save` wrote, with its ledger and its own `privacy`."""
        with _about(path):
            arrays = read_model(path)
            if not isinstance(arrays, dict) or "name" not in arrays:
                raise ModelError("it was not written by Client.save")
        name = arrays.pop("name").tobytes().decode()
        return cls(name or None, {key: np.array(array) for key, array in arrays.items()})

    def _saved(self) -> State:
        return Client.load(self._file).state if self._file and self._file.exists() else {}

    def _catch_up(self) -> None:
        """With what others have written to the file: their steps, and the site's terms unless we were given some."""
        ledger.merge(self.state, saved := self._saved())
        if _PRIVACY in saved and not self._sets_terms:
            self.state[_PRIVACY] = saved[_PRIVACY]

    @contextmanager
    def _keeping(self) -> Iterator[None]:
        """Around whatever changes the state. Another process may be training on the same records."""
        if self._file is None:
            yield
            return
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._file.with_name(f".{self._file.name}.lock")):
            self._catch_up()
            try:
                yield
            finally:
                self.save(self._file)

    def _demands(self, algorithms: Sequence[ClientAlgorithm]) -> list[DPSGD]:
        """The site's own `dp_sgd` and then the server's, where there are any."""
        others, own = [step for step in algorithms if not isinstance(step, DPSGD)], self.privacy
        demands = [step for step in (own, *algorithms) if isinstance(step, DPSGD)]
        if demands:
            Strategy(demands[0], *others)  # raises if they cannot be mixed
        return demands

    def _block(
        self,
        model: Model,
        feed: Loader | None,
        given: Told,
        plan: Plan,
        loss: Callable[[Any, Any], Any] | None = None,
        gradient: Callable[[Model, Any], Model] | None = None,
        trains: bool = True,
    ) -> Device:
        """With no feed, it is for the user's own loop."""
        if is_keras(model) and gradient is None:
            raise InvalidValueError("Train a Keras model with its own fit, and send Update(model.get_weights()).")
        flat = load_flat(model)
        pairing = paired(given, flat)
        fixed, demands = pairing.fixed, self._demands(pairing.told.algorithms)
        if demands and feed is None:
            raise StrategyError("dp_sgd draws the batches and takes the gradients itself, so it needs Client.fit.")
        # Such a loop may thaw a parameter, and a server's control may move any that the server does not hold frozen.
        if flat.module is not None and (feed is None or pairing.told.arrays):
            parameters = dict(flat.module.named_parameters(remove_duplicate=False))
            fixed = {index for index in fixed if flat.names[index] not in parameters}
        packing = Packing(flat, pairing.told, fixed)
        learner: Learner
        if flat.module is not None and gradient is None:
            from fedmeld.client.torch_learner import TorchLearner

            learner = TorchLearner(model, packing, loss)
        else:
            learner = FunctionLearner(gradient or _no_gradient, packing)
        source: Feed = feed or Loader((), True)
        if demands and feed and trains:
            holder = Holder(records_of(feed), cipher_stream(secrets.randbits(128)), self.state)
            learner = source = Private(_clipper(learner), demands, [holder])
        # But for the ledger, the state is a copy until the round has succeeded.
        return Device(learner, source, plan, pairing, dict(self.state))

    def _reply(self, model: Model, block: Device, trained: Trained, weight: float) -> Update:
        packing, (told, _, fixed, from_server) = block.packing, block.pairing

        def is_unchanged(index: int) -> bool:
            place = packing.places.get(packing.firsts[index], slice(0))
            return index in fixed and np.array_equal(trained.w[0, place], block.start[0, place])

        unchanged = set(filter(is_unchanged, packing.sent if self._names_unchanged else ()))
        sent = [index for index in packing.sent if index not in unchanged]
        update = block.update(trained, 0, self.name, weight, sent)
        ledger.merge(block.states[0], self.state)
        self.state, tensors = block.states[0], update.model.tensors
        if not isinstance(block.feed, Private):
            ledger.void(self.state)
        if is_torch(model, "Module"):
            _into(model, packing, trained.w[0])
        if told.names == SINGLE:
            tensors = tensors[0]
        elif told.names != positions(len(told.names)):
            tensors = {told.names[index]: tensor for index, tensor in zip(sent, tensors, strict=True)}
        return replace(
            update, model=tensors, round=told.round if from_server else None, about=dict(about(packing.model)),
            unchanged=tuple(told.names[index] for index in sorted(unchanged)),
        )  # fmt: skip


def _into(model: Model, packing: Packing, vector: Array) -> Model:
    """The vector in a container like the model. A module is itself that container."""
    if not is_torch(model, "Module"):
        return packing.rebuilt(vector)
    packing.load(vector, model)
    return model


def _clipper(learner: Learner) -> Clipper:
    if isinstance(learner, FunctionLearner):
        return Clipper(learner)
    from fedmeld.client.torch_clipper import TorchClipper

    return TorchClipper(learner)  # type: ignore[arg-type]


def _no_gradient(model: Model, batch: Any) -> Model:
    raise InvalidValueError("Training needs a torch module, or gradient=function(model, batch).")


def _fitting(model: Model) -> Any:
    if not is_torch(model, "Module"):
        return nullcontext()
    from fedmeld.client.torch_learner import fitting

    return fitting(model)


@contextmanager
def _about(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"Client state {str(path)!r}: {error}.") from error
