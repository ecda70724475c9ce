"""Evaluating a model: on all held-out rows, and on each client's own."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fedmeld.cohort.passes import spans
from fedmeld.errors import InvalidValueError
from fedmeld.models.tensors import Array
from fedmeld.round.metrics import numeric
from fedmeld.simulation.attacks import Attack
from fedmeld.simulation.federation import Federation, Shards
from fedmeld.simulation.metrics import SIGNS, accuracy, log_probabilities, measured_sign, metric_for
from fedmeld.simulation.models.base import SimulatedModel
from fedmeld.simulation.setup import Setup

Scores = dict[str, float]

_CHUNK_ROWS = 1024


class Evaluator:
    def __init__(self, setup: Setup, data: Federation, model: SimulatedModel, attack: Attack | None) -> None:
        self.data, self.model, self.attack, self.evaluate = data, model, attack, setup.evaluate
        if self.evaluate is None:
            self.name, self.measure = metric_for(setup.metric, data)
        else:
            names = list(self._own(model.vector(model.initial), data.test.rows[:_CHUNK_ROWS]))
            self.name = setup.metric or next((name for name in names if name != "loss"), names[0])
            if self.name not in names:
                raise InvalidValueError(f"metric must be one of those that evaluate returns: {', '.join(names)}.")
        self._sign = {"higher": 1, "lower": -1}.get(setup.better or "") or (
            measured_sign(self.measure, data) if callable(setup.metric) else SIGNS.get(self.name)
        )

    @property
    def sign(self) -> int:
        """1 if a higher value of the metric is better, and -1 if a lower one is."""
        if self._sign is None:
            raise InvalidValueError(f"Say which values of {self.name!r} are better: better='higher' or better='lower'.")
        return self._sign

    def merit(self, w: Array, rows: Array) -> float:
        """The metric such that higher is better. An error is in units of the labels' deviation."""
        value = self._own(w, rows)[self.name] if self.evaluate else self._measured(self._outputs(w, rows), rows)
        return self.sign * value / (self.data.spread if self.name == "rmse" else 1)

    def scores(self, w: Array, held: Shards, clients: Sequence[int]) -> Scores:
        """Of the global model."""
        if self.evaluate:
            each = [self._own(w, held.of(client))[self.name] for client in clients if len(held.of(client))]
            return numeric(self._own(w, held.rows) | self._spread("clients", each))
        outputs, labels = self._outputs(w, held.rows), self.data.labels[held.rows]
        scores = {"loss": self._loss(w, held.rows, outputs), self.name: self._measured(outputs, held.rows)}
        if self.data.classes:
            scores["accuracy"] = accuracy(labels, outputs)
        if self.attack and (trial := self.attack.trial(self.model.features, held.rows, self.data)):
            scores["attack_success"] = accuracy(trial[1], self._outputs_of(w, trial[0], np.arange(len(trial[0]))))
        each = [self._of_client(outputs[held.place(client)], held.of(client)) for client in clients]
        return numeric(scores | self._spread("clients", each))

    def look(self, w: Array, rows: Array) -> Any:
        """What `personal_scores` needs of one client's own model on its rows."""
        return self._own(w, rows)[self.name] if self.evaluate else self._outputs(w, rows)

    def personal_scores(self, looks: Sequence[Any], rows: Sequence[Array]) -> Scores:
        if self.evaluate:
            pooled, each = float(np.average(looks, weights=list(map(len, rows)))), list(looks)
        else:
            pooled = self._measured(np.concatenate(looks), np.concatenate(rows))
            each = list(map(self._of_client, looks, rows))
        return numeric({"personal": pooled} | self._spread("personal", each))

    def constant(self, rows: Array) -> float:
        """The metric of always saying the commonest class, or the mean."""
        if self.evaluate:
            return math.nan
        labels, classes = self.data.labels[self.data.train.rows], len(self.data.classes)
        said = np.log((np.bincount(labels, minlength=classes) + 1e-9) / len(labels)) if classes else self.data.centre
        return self._measured(np.full((len(rows), *np.shape(said)), said), rows)

    def _spread(self, prefix: str, values: Sequence[float]) -> Scores:
        ranked = sorted(filter(math.isfinite, values), reverse=self._sign == -1)
        if not ranked:
            return {}
        worst = ranked[: math.ceil(len(ranked) / 10)]
        mean = {f"{prefix}_mean": sum(ranked) / len(ranked)}
        return mean | {f"{prefix}_worst": sum(worst) / len(worst)} if self._sign else mean

    def _of_client(self, outputs: Array, rows: Array) -> float:
        with suppress(ValueError):  # the user's metric may refuse a client with one class
            return self._measured(outputs, rows) if len(rows) else math.nan
        return math.nan

    def _measured(self, outputs: Array, rows: Array) -> float:
        if not np.isfinite(outputs).all():
            return math.nan
        labels = self.data.labels[rows]
        return self.measure(labels if self.data.classes else self._in_own_units(labels), outputs)

    def _in_own_units(self, values: Array) -> Array:
        return values.astype(np.float64) * self.data.spread + self.data.centre

    def _loss(self, w: Array, rows: Array, outputs: Array) -> float:
        labels, features = self.data.labels[rows], self.model.features
        chunks = [slice(*span) for span in spans(0, len(rows), _CHUNK_ROWS)]
        if self.model.loss:
            losses = [self.model.own_loss(w, features[rows[chunk]], labels[chunk]) for chunk in chunks]
            return float(np.average(losses, weights=[len(rows[chunk]) for chunk in chunks]))
        if self.data.classes:
            return -float(outputs[np.arange(len(rows)), labels].mean())
        return float(np.mean(np.square((outputs - self.data.centre) / self.data.spread - labels)))

    def _outputs(self, w: Array, rows: Array) -> Array:
        return self._outputs_of(w, self.model.features, rows)

    def _outputs_of(self, w: Array, features: Array, rows: Array) -> Array:
        pieces: list[Array] = []
        chunks = [rows[slice(*span)] for span in spans(0, len(rows), _CHUNK_ROWS)]
        self.model.each(lambda chunk: self.model.outputs(w, features.take(chunk, axis=0)), chunks, pieces.append)
        outputs = np.concatenate(pieces)
        return log_probabilities(outputs) if self.data.classes else self._in_own_units(outputs[:, 0])

    def _own(self, w: Array, rows: Array) -> Scores:
        assert self.evaluate is not None
        result = self.evaluate(
            self.model.given(w), *self.model.given_data(self.model.features[rows], self.data.labels[rows])
        )
        values = result if isinstance(result, Mapping) else {"score": result}
        with suppress(TypeError, ValueError):
            if values:
                return {str(name): float(value) for name, value in values.items()}
        raise InvalidValueError(f"evaluate must return a number or a dict of numbers, not {result!r:.60}.")
