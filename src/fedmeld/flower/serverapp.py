"""Strategies for Flower's Message interface, `flwr.serverapp.strategy`."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, override

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid, strategy

from fedmeld.errors import InvalidValueError, RoundError
from fedmeld.flower import presets, protocol, saving
from fedmeld.flower.adapter import Adapter
from fedmeld.flower.blobs import Blobs, encoded, from_record, to_record
from fedmeld.flower.log import logger
from fedmeld.flower.replies import Reply, check_size, failure
from fedmeld.round.metrics import numeric
from fedmeld.steps import distance
from fedmeld.steps.base import Step

Method = Callable[..., Any]


class MeldStrategy(Adapter, strategy.FedAvg):
    __doc__ = Adapter.__doc__
    _usual_tau = 1e-3

    def __init__(self, *arguments: Any, accept_failures: bool = True, **keywords: Any) -> None:
        self.accept_failures = accept_failures
        super().__init__(*arguments, **keywords)
        self._wrap("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")

    @override
    def summary(self) -> None:
        logger.info("\t├──> fedmeld: %s", self._run.strategy)
        super().summary()

    @override
    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> strategy.Result:
        """Run Flower's loop. Raises rather than return a model that no round has trained."""
        run = self._run

        def evaluate(round: int, arrays: ArrayRecord) -> MetricRecord | None:
            skipped = run.replays(round + 1) or self._no_result(round)
            metrics = None if skipped or evaluate_fn is None else evaluate_fn(round, arrays)
            run.evaluated("server", numeric(dict(metrics or {})))
            return metrics

        arrays = self._see(0, initial_arrays)
        result = super().start(
            grid, arrays, num_rounds, timeout, train_config, evaluate_config, evaluate_fn and evaluate
        )
        if run.failures.untrained:
            raise RoundError(f"No round accepted anything, so the model is untrained. {run.failures.cause}")
        if (run.resumed or run.is_over) and not result.arrays:
            result.arrays = arrays
        return result

    @override
    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self.fraction_train:
            return []
        least = max(self.min_available_nodes, self.min_train_nodes)
        while len(nodes := list(grid.get_node_ids())) < least:
            logger.info("Waiting for nodes: %d are connected, and %d are needed.", len(nodes), least)
            time.sleep(1)
        size = max(int(len(nodes) * self.fraction_train), self.min_train_nodes, 1)
        chosen = self._run.select(list(map(str, nodes)), size)
        config["server-round"] = server_round
        if (mu := self._proximal_mu()) is not None:
            config[protocol.MESSAGE_MU] = mu
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        return [Message(content, int(node), MessageType.TRAIN) for node in chosen]

    @override
    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        read = [self._reply(message, training=True) for message in replies]
        if (merged := self._run.merge(server_round, read, self.accept_failures)) is None:
            return None, None
        metrics = self._record(merged.accepted, self.train_metrics_aggr_fn)
        metrics.update(merged.figures)
        return to_record(merged.model), metrics

    @override
    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        usable = self._usable([self._reply(message, training=False) for message in replies])
        return self._record(usable, self.evaluate_metrics_aggr_fn) if usable else None

    def _record(self, replies: Sequence[Reply], function: Method) -> MetricRecord:
        # Flower's default lets one client's NaN, or extra key, spoil the mean.
        flowers = getattr(function, "__module__", "").startswith("flwr.")
        own = None if flowers else lambda contents: function(contents, self.weighted_by_key)
        return MetricRecord(self._metrics(replies, own))

    def _reply(self, message: Message, training: bool) -> Reply:
        node = str(message.metadata.src_node_id)
        if message.has_error():
            return failure(node, message.error.reason)
        content, key = message.content, self.weighted_by_key
        reply = Reply(node, content)
        try:
            check_size(content, "records")
            for record in content.config_records.values():
                reply.notes = {name: note for name, note in record.items() if _is_note(name)} | dict(reply.notes)
            metrics = next((record for record in content.metric_records.values() if key in record), None)
            if metrics is None:
                raise InvalidValueError(f"no MetricRecord of its reply has the weight {key!r}")
            reply.measure(metrics[key], metrics)
            reply.metrics = {name: value for name, value in metrics.items() if name != key}
            if training:
                reply.model = from_record(self._arrays_in(content))
        except InvalidValueError as error:
            reply.fault = str(error)
        return reply

    def _arrays_in(self, content: RecordDict) -> ArrayRecord:
        records = dict(content.array_records)
        if self.arrayrecord_key not in records and len(records) != 1:
            raise InvalidValueError(f"it has {len(records)} ArrayRecords, and none is called {self.arrayrecord_key!r}")
        return records.get(self.arrayrecord_key, next(iter(records.values())))

    def _around_configure_train(
        self, method: Method, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        model = self._begin(server_round, arrays)
        messages = []
        with self._run.within_budget():
            messages = [] if self._run.idles(server_round) else list(method(server_round, model, config, grid))
        if self._run.idles(server_round):
            return []
        models = [sent.content.array_records.get(self.arrayrecord_key) for sent in messages]
        self._sending(_targets(messages), models, lambda: grid.get_node_ids())
        return self._instructed(messages, training=True)

    def _around_aggregate_train(
        self, method: Method, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if not self._before_aggregating(server_round):  # a subclass's own loop gets the saved model here
            return to_record(self._run.model) if server_round == self._run.resumed else None, None
        messages, overridden = list(replies), getattr(method, "__func__", None) is not MeldStrategy.aggregate_train
        self._note_replies(lambda: [self._reply(message, training=True) for message in messages], overridden)
        with self._run.within_budget():
            arrays, metrics = method(server_round, messages)
            return self._finish(arrays), metrics
        return None, None

    def _around_configure_evaluate(
        self, method: Method, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        model = self._see(server_round, arrays)
        messages = list(method(server_round, model, config, grid)) if self._evaluates(server_round) else []
        return self._instructed(messages, training=False)

    def _around_aggregate_evaluate(
        self, method: Method, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        messages = list(replies)
        metrics: MetricRecord | None = method(server_round, messages) if self._evaluates(server_round) else None
        if metrics is not None:
            clients = sum(not self._reply(message, training=False).fault for message in messages)
            self._evaluated(server_round, None, dict(metrics), clients)
        return metrics

    def _instructed(self, messages: list[Message], training: bool) -> list[Message]:
        if told := self._run.nodes.instructions(self._run.server, self._run.strategy, _targets(messages), training):
            records = {one: to_record([encoded(np.frombuffer(one, np.uint8))]) for one in set(told)}
            for message, one in zip(messages, told, strict=True):
                message.content = RecordDict({**message.content, protocol.INSTRUCTIONS: records[one]})
        return messages

    def _fraction(self) -> float:
        return self.fraction_train

    def _to_blobs(self, model: ArrayRecord | None) -> Blobs:
        return from_record(model) if model else {}

    def _from_blobs(self, blobs: Blobs) -> ArrayRecord:
        return to_record(blobs)


def _is_note(name: str) -> bool:
    return name.startswith(protocol.PREFIX) or name == protocol.PLAIN_NAME


def _targets(messages: Iterable[Message]) -> list[str]:
    return [str(message.metadata.dst_node_id) for message in messages]


def _own_after_five(usual: Sequence[Any], *keywords: int) -> tuple[list[Any], list[Any]]:
    """Flower puts these strategies' own arguments in the midst of the usual ones. Gives the usual, and the own."""
    own = usual[5 : 5 + len(keywords)]
    return [*usual[:5], *usual[5 + len(keywords) :]], [*own, *keywords[len(own) :]]


class Krum(presets.Preset, MeldStrategy):
    """The best update by Krum's score."""

    def __init__(self, *usual: Any, num_malicious_nodes: int = 0, **more: Any) -> None:
        rest, (self.num_malicious_nodes,) = _own_after_five(usual, num_malicious_nodes)
        super().__init__(*rest, **more)

    def _steps(self) -> Step:
        return distance.Krum(f=self.num_malicious_nodes)


class MultiKrum(presets.Preset, MeldStrategy):
    """The plain mean of the `num_nodes_to_select` best updates by Krum's score."""

    def __init__(self, *usual: Any, num_malicious_nodes: int = 0, num_nodes_to_select: int = 1, **more: Any) -> None:
        rest, own = _own_after_five(usual, num_malicious_nodes, num_nodes_to_select)
        self.num_malicious_nodes, self.num_nodes_to_select = own
        super().__init__(*rest, **more)

    def _steps(self) -> Step:
        return distance.MultiKrum(f=self.num_malicious_nodes, m=self.num_nodes_to_select)


class Bulyan(Krum):
    """Repeated Krum, then in each coordinate the mean of the values nearest the median.

    By default it allows for as many malicious nodes as it can.
    """

    def __init__(
        self, *usual: Any, num_malicious_nodes: int = presets.UNSET, selection_rule: Any = None, **more: Any
    ) -> None:
        presets.check_selects_by_krum(selection_rule)
        super().__init__(*usual, num_malicious_nodes=num_malicious_nodes, **more)

    def _steps(self) -> Step:
        return distance.Bulyan(f=presets.tolerated(self.num_malicious_nodes))


# fmt: off
class FedAvg(presets.Preset, MeldStrategy):
    """The mean, weighted by examples."""


class FedAvgM(presets.FedAvgM, FedAvg): ...
class FedAdam(presets.FedAdam, FedAvg): ...
class FedYogi(presets.FedYogi, FedAvg): ...
class FedAdagrad(presets.FedAdagrad, FedAvg): ...
class FedProx(presets.FedProx, FedAvg): ...
class FedMedian(presets.FedMedian, FedAvg): ...
class FedTrimmedAvg(presets.FedTrimmedAvg, FedAvg): ...
class FedAvgWithModelSaving(saving.FedAvgWithModelSaving, FedAvg): ...
class AdvancedCheckpointing(saving.AdvancedCheckpointing, FedAvgWithModelSaving): ...
class WeightedFedAvg(saving.WeightedFedAvg, FedAvgWithModelSaving): ...
class SelectiveFedAvg(saving.SelectiveFedAvg, FedAvgWithModelSaving): ...
class DPFedAvg(saving.DPFedAvg, FedAvgWithModelSaving): ...
class RobustFedAvg(saving.RobustFedAvg, FedAvgWithModelSaving): ...
class AdaptiveFedAvg(saving.AdaptiveFedAvg, FedAvgWithModelSaving): ...
class PersonalizedFedAvg(saving.PersonalizedFedAvg, FedAvgWithModelSaving): ...
# fmt: on
