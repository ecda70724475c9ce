"""Strategies for Flower's classic interface, `flwr.server.strategy`."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, override

from flwr.common import EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Scalar
from flwr.server import ClientManager, SimpleClientManager, strategy
from flwr.server.client_proxy import ClientProxy

from fedmeld.errors import InvalidValueError
from fedmeld.flower import presets, protocol, saving, secure_sum
from fedmeld.flower.adapter import Adapter
from fedmeld.flower.blobs import NUMPY, Blobs
from fedmeld.flower.log import hide_counts
from fedmeld.flower.replies import Reply, failure, mean_metrics
from fedmeld.round.metrics import numeric
from fedmeld.steps import distance
from fedmeld.steps.base import Step

Metrics = dict[str, Scalar]
Failures = list[tuple[ClientProxy, Any] | BaseException]
Method = Callable[..., Any]

_A_DAY = 86400  # as long as Flower's own strategies wait for clients


class MeldStrategy(Adapter, strategy.FedAvg):
    __doc__ = Adapter.__doc__
    _usual_tau = 1e-9

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._sent = False
        """Whether the round's model has gone to the clients. From then on, `evaluate` cannot replace it."""
        self._wrap("initialize_parameters", "configure_fit", "aggregate_fit")
        self._wrap("evaluate", "configure_evaluate", "aggregate_evaluate")

    @override
    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        proxies = self._chosen(client_manager)
        config = dict(self.on_fit_config_fn(server_round)) if self.on_fit_config_fn else {}
        if (mu := self._proximal_mu()) is not None:
            config[protocol.CLASSIC_MU] = mu
        return [(proxy, FitIns(parameters, dict(config))) for proxy in proxies]

    def _chosen(self, manager: ClientManager) -> list[ClientProxy]:
        size, least = self.num_fit_clients(manager.num_available())
        own_sampling = getattr(type(manager), "sample", None) is not SimpleClientManager.sample
        if own_sampling and self._run.strategy.sampler is None:  # it may bar some clients
            return manager.sample(num_clients=size, min_num_clients=least)
        manager.wait_for(max(size, least), _A_DAY)
        proxies = dict(manager.all())
        size, _ = self.num_fit_clients(len(proxies))
        if not size:
            return []
        # Flower drops a round that asks nobody, but a private one must be released. This reply will be ignored.
        return [proxies[node] for node in self._run.select(list(proxies), size) or sorted(proxies)[:1]]

    @override
    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: Failures
    ) -> tuple[Parameters | None, Metrics]:
        secure = len(results) > 1 and all(result.parameters is results[0][1].parameters for _, result in results)
        merged = self._run.merge(server_round, _replies(results, failures, training=True), self.accept_failures, secure)
        if merged is None:
            return None, {}
        metrics = self._metrics(merged.accepted, self.fit_metrics_aggregation_fn) | merged.figures
        if merged.rejected:
            metrics["rejections"] = json.dumps(merged.rejected)
        return self._from_blobs(merged.model), metrics

    @override
    def aggregate_evaluate(
        self, server_round: int, results: list[tuple[ClientProxy, EvaluateRes]], failures: Failures
    ) -> tuple[float | None, Metrics]:
        usable = self._usable(_replies(results, failures, training=False))
        losses = mean_metrics([replace(reply, metrics={"loss": reply.loss}) for reply in usable])
        return losses.get("loss"), self._metrics(usable, self.evaluate_metrics_aggregation_fn)

    def _around_initialize_parameters(self, method: Method, client_manager: ClientManager) -> Parameters | None:
        self._sent = False
        initial: Parameters | None = self._see(0, method(client_manager))
        return initial

    def _around_configure_fit(
        self, method: Method, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        model, self._sent = self._begin(server_round, parameters), True
        pairs = []
        with self._run.within_budget():
            pairs = [] if self._run.idles(server_round) else list(method(server_round, model, client_manager))
        if self._run.idles(server_round):
            return []
        self._sending(
            [proxy.cid for proxy, _ in pairs], [ins.parameters for _, ins in pairs], lambda: client_manager.all()
        )
        hide_counts(self._run.nodes.secret)
        if order := secure_sum.order(self._run.server):
            pairs = [(proxy, replace(ins, config={**ins.config, protocol.CLIP: order})) for proxy, ins in pairs]
        return self._instructed(pairs, training=True)

    def _around_aggregate_fit(
        self, method: Method, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: Failures
    ) -> tuple[Parameters | None, Metrics]:
        hide_counts(False)
        self._sent = False
        if not self._before_aggregating(server_round, self.initial_parameters):
            return None, {}
        overridden = getattr(method, "__func__", None) is not MeldStrategy.aggregate_fit
        self._note_replies(lambda: _replies(results, failures, training=True), overridden)
        with self._run.within_budget():
            parameters, metrics = method(server_round, results, failures)
            return self._finish(parameters), metrics
        return None, {}

    def _around_configure_evaluate(
        self, method: Method, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        model, self._sent = self._see(server_round, parameters), True
        pairs = list(method(server_round, model, client_manager)) if self._evaluates(server_round) else []
        return self._instructed(pairs, training=False)

    def _around_aggregate_evaluate(
        self, method: Method, server_round: int, results: list[tuple[ClientProxy, EvaluateRes]], failures: Failures
    ) -> tuple[float | None, Metrics]:
        loss, metrics = method(server_round, results, failures)
        if loss is not None:
            clients = sum(not reply.fault for reply in _replies(results, [], training=False))
            self._evaluated(server_round, loss, metrics, clients)
        return loss, metrics

    def _around_evaluate(self, method: Method, server_round: int, parameters: Parameters) -> Any:
        run = self._run
        settled = (self._sent or server_round < run.round) and not run.replays(server_round)
        if settled and run.model and self._to_blobs(parameters) != run.model:
            return method(server_round, parameters)  # the user's look at another model
        model = self._see(server_round, parameters)
        result = None if run.replays(server_round + 1) or self._no_result(server_round) else method(server_round, model)
        if result is not None:
            run.evaluated("server", numeric({**result[1], "loss": result[0]}))
        return result

    def _instructed[Ins: (FitIns, EvaluateIns)](
        self, pairs: list[tuple[ClientProxy, Ins]], training: bool
    ) -> list[tuple[ClientProxy, Ins]]:
        told = self._run.nodes.instructions(
            self._run.server, self._run.strategy, [proxy.cid for proxy, _ in pairs], training
        )
        if told is None:
            return pairs
        return [
            (proxy, replace(ins, config={**ins.config, protocol.INSTRUCTIONS: one}))
            for (proxy, ins), one in zip(pairs, told, strict=True)
        ]

    def _fraction(self) -> float:
        return self.fraction_fit

    def _to_blobs(self, model: Parameters | None) -> Blobs:
        return list(model.tensors) if model else []

    def _from_blobs(self, blobs: Blobs) -> Parameters:
        return Parameters(list(blobs.values() if isinstance(blobs, dict) else blobs), NUMPY)


def _node(proxy: object) -> str | None:
    cid = getattr(proxy, "cid", None)
    return str(cid) if isinstance(cid, str | int) else None


def _replies(results: list[tuple[ClientProxy, Any]], failures: Failures, training: bool) -> list[Reply]:
    failed = [
        failure(_node(item[0]), item[1].status.message) if isinstance(item, tuple) else failure(None, item)
        for item in failures
    ]
    return [_reply(_node(proxy), result, training) for proxy, result in results] + failed


def _reply(node: str | None, result: Any, training: bool) -> Reply:
    metrics = getattr(result, "metrics", None)  # a unit test's stand-in often has none
    reply = Reply(node, notes=metrics if isinstance(metrics, Mapping) else {})
    try:
        reply.measure(result.num_examples, reply.notes)
        reply.metrics = {name: value for name, value in reply.metrics.items() if not name.startswith(protocol.PREFIX)}
        reply.original = result.num_examples, reply.metrics
        if training:
            reply.model = result.parameters.tensors
        elif finite := numeric({"loss": result.loss}):
            reply.loss = finite["loss"]
        else:
            raise InvalidValueError(f"its loss is {result.loss!r:.40}")
    except InvalidValueError as error:
        reply.fault = str(error)
    return reply


class MultiKrum(presets.Preset, MeldStrategy):
    """The plain mean of the `num_clients_to_keep` best updates by Krum's score: by default, all but the malicious.

    With neither number given, it allows for as many malicious clients as it can.
    """

    def __init__(
        self, *, num_malicious_clients: int = presets.UNSET, num_clients_to_keep: int = 0, **more: Any
    ) -> None:
        self.num_malicious_clients, self.num_clients_to_keep = num_malicious_clients, num_clients_to_keep
        super().__init__(**more)

    def _steps(self) -> Step:
        f, keep = self.num_malicious_clients, self.num_clients_to_keep
        return distance.MultiKrum(f=f, m=keep) if keep else distance.MultiKrum(f=presets.tolerated(f))


class Krum(MultiKrum):
    """The best update by Krum's score, or `MultiKrum` if `num_clients_to_keep` is given."""

    def _steps(self) -> Step:
        return super()._steps() if self.num_clients_to_keep else distance.Krum(f=self.num_malicious_clients)


class Bulyan(presets.Preset, MeldStrategy):
    """Repeated Krum, then in each coordinate the mean of the values nearest the median.

    By default it allows for as many malicious clients as it can.
    """

    def __init__(
        self,
        *,
        num_malicious_clients: int = presets.UNSET,
        first_aggregation_rule: Any = None,
        to_keep: int = 0,
        **more: Any,
    ) -> None:
        presets.check_selects_by_krum(first_aggregation_rule, to_keep)
        self.num_malicious_clients = num_malicious_clients
        super().__init__(**more)

    def _steps(self) -> Step:
        return distance.Bulyan(f=presets.tolerated(self.num_malicious_clients))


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
