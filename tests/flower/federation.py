"""Flower's own two loops over clients in this process, behind one face. Nothing touches a network."""

import io
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.common import Code, EvaluateRes, FitRes, Parameters, Status
from flwr.server import Server, SimpleClientManager

from fedmeld.flower.client import Site

if find_spec("flwr.supercore.task_identity"):  # newer Flower makes no Message without it
    identity = import_module("flwr.supercore.task_identity").TaskIdentity
    identity.task_id = identity.run_id = identity.node_id = 1

OK = Status(Code.OK, "")


def blob(array):
    if isinstance(array, bytes):
        return array
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def arrays_of(blobs):
    return [np.load(io.BytesIO(one)) for one in blobs]


@dataclass
class Node:
    """A plain Flower client. `train(model, round)` gives arrays or raw blobs, or raises."""

    id: int
    train: object
    weight: object = 10
    name: str | None = None
    metrics: dict = field(default_factory=dict)
    loss: float = 1.0
    got: list = field(default_factory=list)
    """The config and model of each training message."""

    def trained(self, model, config):
        self.got.append((dict(config), model))
        return list(map(blob, self.train(model, config.get("round", config.get("server-round")))))

    def classic_fit(self, ins):
        blobs = self.trained(arrays_of(ins.parameters.tensors), ins.config)
        metrics = self.metrics | ({"name": self.name} if self.name else {})
        return FitRes(OK, Parameters(blobs, "numpy.ndarray"), self.weight, metrics)

    def classic_evaluate(self, ins):
        return EvaluateRes(OK, self.loss, self.weight, self.metrics)

    def message_train(self, message):
        arrays = message.content["arrays"]
        blobs = self.trained(arrays.to_numpy_ndarrays(), message.content["config"])
        content = RecordDict({"arrays": Messages.model(blobs), "m": self._record()})
        if self.name:
            content["about"] = ConfigRecord({"name": self.name})
        return Message(content, reply_to=message)

    def message_evaluate(self, message):
        return Message(RecordDict({"m": self._record(loss=self.loss)}), reply_to=message)

    def _record(self, **more):
        return MetricRecord({"num-examples": self.weight, **self.metrics, **more})


class SiteNode:
    """A client built on `Site`. `train(site)` gives the update, and `judge(site)` the loss."""

    def __init__(self, id, name, train, judge=lambda site: 0.0, folder=None):
        self.id, self.train, self.judge, self.folder = id, train, judge, folder
        self.context = Context(1, id, {"name": name} if name else {}, RecordDict(), {})

    def _site(self, *received):
        return Site(self.context, *received, folder=self.folder)

    def classic_fit(self, ins):
        site = self._site(arrays_of(ins.parameters.tensors), ins.config)
        arrays, weight, metrics = site.reply(self.train(site))
        return FitRes(OK, Classic.model(arrays), weight, dict(ConfigRecord(metrics)))

    def classic_evaluate(self, ins):
        site = self._site(arrays_of(ins.parameters.tensors), ins.config)
        return EvaluateRes(OK, *site.evaluation(self.judge(site), 1))

    def message_train(self, message):
        site = self._site(message)
        return site.reply(self.train(site))

    def message_evaluate(self, message):
        site = self._site(message)
        return site.evaluation(self.judge(site), 1)


@dataclass
class Outcome:
    model: list
    training: dict
    """Metrics by round."""
    losses: dict


class Proxy:
    def __init__(self, node):
        self.cid, self.node = str(node.id), node

    def fit(self, ins, timeout, group_id):
        return self.node.classic_fit(ins)

    def evaluate(self, ins, timeout, group_id):
        return self.node.classic_evaluate(ins)


class Classic:
    ours, flowers = import_module("fedmeld.flower.server"), import_module("flwr.server.strategy")
    aggregate, configure, fraction, malicious = (
        "aggregate_fit",
        "configure_fit",
        "fraction_fit",
        "num_malicious_clients",
    )

    @staticmethod
    def model(arrays):
        return Parameters(list(map(blob, arrays)), "numpy.ndarray")

    @staticmethod
    def arrays(model):
        return arrays_of(model.tensors)

    @classmethod
    def run(cls, make, initial, nodes, rounds, evaluate=None):
        """`make(**arguments)` gives the strategy."""
        arguments = {"initial_parameters": cls.model(initial), "on_fit_config_fn": lambda round: {"round": round}}
        if evaluate:
            arguments["evaluate_fn"] = lambda round, model, _: (evaluate(round, model), {})
        server = Server(client_manager=SimpleClientManager(), strategy=make(**arguments))
        server.set_max_workers(1)
        for node in nodes:
            server.client_manager().register(Proxy(node))
        history, _ = server.fit(rounds, None)
        training = {}
        for name, values in history.metrics_distributed_fit.items():
            for round, value in values:
                training.setdefault(round, {})[name] = value
        return Outcome(cls.arrays(server.parameters), training, dict(history.losses_distributed))

    @classmethod
    def replies(cls, models, weights):
        return [(None, FitRes(OK, cls.model(model), w, {})) for model, w in zip(models, weights, strict=True)], []


class Grid:
    def __init__(self, nodes):
        self.nodes = {node.id: node for node in nodes}

    def get_node_ids(self):
        return list(self.nodes)

    def send_and_receive(self, messages, timeout=None):
        return [self._answer(message) for message in messages]

    def _answer(self, message):
        try:
            return getattr(self.nodes[message.metadata.dst_node_id], f"message_{message.metadata.message_type}")(
                message
            )
        except Exception as error:
            return Message(Error(2, repr(error)), reply_to=message)


class Messages:
    ours, flowers = import_module("fedmeld.flower.serverapp"), import_module("flwr.serverapp.strategy")
    aggregate, configure = "aggregate_train", "configure_train"
    fraction, malicious = "fraction_train", "num_malicious_nodes"

    @staticmethod
    def model(arrays):
        named = arrays.items() if isinstance(arrays, dict) else enumerate(arrays)
        return ArrayRecord({str(name): Array("", (), "numpy.ndarray", blob(array)) for name, array in named})

    @staticmethod
    def arrays(model):
        return model.to_numpy_ndarrays()

    @classmethod
    def run(cls, make, initial, nodes, rounds, evaluate=None):
        judge = evaluate and (lambda round, arrays: MetricRecord({"loss": evaluate(round, cls.arrays(arrays))}))
        result = make().start(Grid(nodes), cls.model(initial), rounds, evaluate_fn=judge)
        training = {round: dict(record) for round, record in result.train_metrics_clientapp.items()}
        losses = {round: record["loss"] for round, record in result.evaluate_metrics_clientapp.items()}
        return Outcome(cls.arrays(result.arrays), training, losses)

    @classmethod
    def replies(cls, models, weights):
        contents = [
            RecordDict({"arrays": cls.model(model), "m": MetricRecord({"num-examples": weight})})
            for model, weight in zip(models, weights, strict=True)
        ]
        return ([Message(content, 1, "train") for content in contents],)


def aggregated(face, strategy, models, weights=None):
    """One bare call of `aggregate_*`, as in a user's unit test."""
    replies = face.replies(models, weights or [1] * len(models))
    return face.arrays(getattr(strategy, face.aggregate)(1, *replies)[0])


def initial(dtype=np.float64):
    return [np.linspace(-1, 1, 6, dtype=dtype).reshape(2, 3), np.ones(4, dtype)]


def wanderer(seed):
    """Training that depends on the model, the client and the round."""

    def train(model, round):
        rng = np.random.default_rng([seed, round])
        return [(0.8 * tensor + rng.normal(0.1, 0.3, tensor.shape)).astype(tensor.dtype) for tensor in model]

    return train


def nodes(count=5, first_id=100, equal=False, named=False):
    return [
        Node(first_id + k, wanderer(k), 10 if equal else 10 + 7 * k, f"site{k}" if named else None, loss=1.0 + k)
        for k in range(count)
    ]


def crash(model, round):
    raise RuntimeError("out of memory")


def nan(model, round):
    return [np.full_like(tensor, np.nan) for tensor in model]


def assert_close(first, second, tolerance=1e-10):
    assert len(first) == len(second)
    for one, other in zip(first, second, strict=True):
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)
