"""What a ClientApp needs for strategies that change how clients train, in either of Flower's interfaces."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict

from fedmeld.client import ledger
from fedmeld.client.client import Client, Reply
from fedmeld.client.pairing import Told
from fedmeld.errors import InvalidValueError, MismatchError
from fedmeld.flower import protocol
from fedmeld.flower.blobs import decode, encode, from_record, to_record
from fedmeld.models.containers import Model, flatten, form_of, positions, rebuild
from fedmeld.models.layout import Layout
from fedmeld.models.tensors import Array, is_torch, read_whole
from fedmeld.round.metrics import numeric
from fedmeld.round.update import Update
from fedmeld.steps.clients import FedProx
from fedmeld.steps.dp_sgd import DPSGD

_STATE = "fedmeld.state"


class _Client(Client):
    _names_unchanged = False  # Flower's own strategies need every tensor

    def release(self, what: str, remedy: str) -> None:
        """Before something leaves without noise. Refuse if there is a guarantee to lose, and else note its lack."""
        if self.privacy or ledger.read(self.state):
            raise InvalidValueError(f"This site protects its records with dp_sgd, and {what} has no noise. {remedy}.")
        with self._keeping():
            ledger.void(self.state)


class Site:
    """One client's handling of one message: `Site(context, message)`, or `Site(context, parameters, config)`.

    Controls, personal layers and the privacy ledger are kept in `context.state`.

    Args:
        name: What the server calls this client. By default `name` in the node's config.
        folder: Also keep the state in a file here, so that it survives the run.
        weighted_by_key: As given to the strategy, in the Message interface.
        privacy: This site's own `dp_sgd`, which holds whatever the server says. It needs a name and a folder.
        release_metrics: Under `dp_sgd`, send metrics and evaluations all the same. ε does not cover their rows.
    """

    def __init__(
        self,
        context: Context,
        received: Message | Sequence[Array],
        config: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        folder: str | os.PathLike[str] | None = None,
        weighted_by_key: str = "num-examples",
        privacy: DPSGD | str | None = None,
        release_metrics: bool = False,
    ) -> None:
        label = context.node_config.get(protocol.PLAIN_NAME) if name is None else name
        self.name = None if label is None else str(label)
        self._context, self._weight_key = context, weighted_by_key
        self._message = received if isinstance(received, Message) else None
        self.model: Model
        """The global model, as read-only arrays by name or in a list."""
        if isinstance(received, Message):
            self._arrays_key, self.model, self.config = _opened(received.content)
        elif config is None:
            raise InvalidValueError("Site takes a Message, or the parameters and config of a NumPyClient.")
        else:
            self.model, self.config = list(received), dict(config)
        mu = self.config.get(protocol.MESSAGE_MU, self.config.get(protocol.CLASSIC_MU))
        self._told: Told = self.config.get(protocol.INSTRUCTIONS) or (FedProx(mu=mu) if mu else None)
        stem = quote(self.name or str(context.node_id), safe="")
        file = None if folder is None else Path(folder, f"{stem}.safetensors")
        self._lasts, self._releases_metrics = bool(file and self.name), release_metrics
        self._made: Model = None
        if privacy is not None:
            self._require_lasting()
        record = context.state.array_records.get(_STATE)
        state = decode(from_record(record)).container if record else None
        self._client = _Client(self.name, state, privacy=privacy, file=file)

    def fit(self, model: Model, batches: Iterable[Any], **training: Any) -> Update:
        """`Client.fit` from the global model. Give a torch module to load it into, or `site.model` and `gradient=`."""
        with self._remembering():
            update = self._client.fit(self.load(model), batches, self._told, **training)
        self._made = update.model
        return update

    @contextmanager
    def correcting(self, module: Any, optimizer: Any, *, weight: float) -> Iterator[Reply]:
        """`Client.correcting`, for your own training loop. Loads the global model into the module."""
        loop = self._client.correcting(self.load(module), optimizer, self._told, weight=weight)
        with self._remembering(), loop as reply:
            yield reply

    def personalise(self, model: Model, batches: Iterable[Any] = (), **training: Any) -> Model:
        """`Client.personalise`: the model to evaluate here. It is the global one unless the strategy personalises."""
        return self._client.personalise(self.load(model), batches, self._told, **training)

    def epsilon(self, delta: float | None = None) -> float:
        """`Client.epsilon`, over every run that has used this folder."""
        self._require_lasting()
        return self._client.epsilon(delta)

    def load(self, model: Model) -> Model:
        """Put the global model into a torch module. Anything else is taken to hold it already."""
        if is_torch(model, "Module"):
            own, given = flatten(model), flatten(self.model)
            if given.names == positions(len(own.names)):
                given = given._replace(names=own.names)
            try:
                tensors = Layout.of(own).arrange(given)
            except MismatchError as error:
                raise MismatchError(f"The server's model does not fit this client's: {error}.") from None
            arrays = [np.require(read_whole(tensor), requirements="W") for tensor in tensors]
            model.load_state_dict(rebuild(form_of(own.container), arrays, "cpu"))
        return model

    def reply(self, update: Update, **metrics: float) -> Any:
        """What to return from training: a `Message`, or a NumPyClient's `(parameters, num_examples, metrics)`."""
        flat, numbers = flatten(update.model), numeric({**(update.metrics or {}), **metrics})
        if update.model is not self._made:
            self._release("a model that Site.fit did not make", "Train with Site.fit")
        if numbers:
            self._release_metrics()
        tensors = list(map(read_whole, flat.tensors))
        notes: dict[str, Any] = {protocol.PREFIX + name: extra for name, extra in numeric(update.all_extras()).items()}
        notes |= {protocol.NAME: self.name} if self.name else {}
        if self._message is None:
            return tensors, round(update.weight), numbers | notes
        names = flat.names
        if self._told is None or isinstance(self._told, FedProx):  # then the client did not know the server's names
            names = names if set(names) == set(self.model) else tuple(self.model)
        content = RecordDict({
            self._arrays_key: to_record(encode(dict(zip(names, tensors, strict=True)))),
            "metrics": MetricRecord({**numbers, self._weight_key: float(update.weight)}),
            protocol.NOTES: ConfigRecord(notes),
        })  # fmt: skip
        return Message(content, reply_to=self._message)

    def evaluation(self, loss: float, weight: int, **metrics: float) -> Any:
        """What to return from evaluation: a `Message`, or a NumPyClient's `(loss, num_examples, metrics)`."""
        self._release_metrics()
        if self._message is None:
            return float(loss), int(weight), numeric(metrics)
        record = MetricRecord({**numeric(metrics), "loss": float(loss), self._weight_key: int(weight)})
        return Message(RecordDict({"metrics": record}), reply_to=self._message)

    def _require_lasting(self) -> None:
        if not self._lasts:
            raise InvalidValueError("A privacy ledger must outlast the run, so the site needs a name and a folder=.")

    def _release_metrics(self) -> None:
        if not self._releases_metrics:
            self._release("a metric", "Send none, or pass release_metrics=True if its rows need no protection")

    def _release(self, what: str, remedy: str) -> None:
        if self._client.privacy or ledger.NO_NOISE not in ledger.read(self._client.state):
            with self._remembering():
                self._client.release(what, remedy)

    @contextmanager
    def _remembering(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._client.state:
                self._context.state[_STATE] = to_record(encode(self._client.state))


def _opened(content: RecordDict) -> tuple[str, Model, dict[str, Any]]:
    """The key of the model, the model, and the config with our instructions in it."""
    records = dict(content.array_records)
    config: dict[str, Any] = {key: value for record in content.config_records.values() for key, value in record.items()}
    if told := records.pop(protocol.INSTRUCTIONS, None):
        config[protocol.INSTRUCTIONS] = read_whole(decode(from_record(told)).tensors[0]).tobytes()
    if "arrays" not in records and len(records) != 1:
        raise InvalidValueError(f"The message has {len(records)} ArrayRecords, and none is called 'arrays'.")
    key = "arrays" if "arrays" in records else next(iter(records))
    return key, decode(from_record(records[key])).container, config
