"""Running one cell, wherever it has been sent."""

import math
import time
import warnings
from typing import Any

import numpy as np

from fedmeld.checkpoints.timeline import timeline
from fedmeld.client.loop import Clients
from fedmeld.comparison.cells import ALONE, POOLED
from fedmeld.data.source import Source
from fedmeld.errors import FedmeldError, FedmeldWarning
from fedmeld.kernels.threads import single_blas_thread
from fedmeld.models.tensors import Array
from fedmeld.simulation.evaluation import Scores
from fedmeld.simulation.running import Runner
from fedmeld.simulation.setup import Setup
from fedmeld.simulation.simulation import Simulation

Result = dict[str, Any]
"""JSON. Its "status" is ok, diverged, stopped or failed."""

_MOST_ALONE = 100


def failed(error: BaseException | str) -> Result:
    plain = isinstance(error, FedmeldError | str)
    return {"status": "failed", "message": (str(error) if plain else f"{type(error).__name__}: {error}")[:500]}


def measure(label: str, setup: Setup, source: Source) -> Result:
    began = time.process_time()
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"), single_blas_thread():
            warnings.simplefilter("ignore", FedmeldWarning)
            simulation = Simulation(setup.model_copy(update={"data": source}))
            result = {ALONE: _alone, POOLED: _pooled}.get(label, _federated)(simulation)
    except Exception as error:  # a user's own step may raise anything, and the other cells go on
        return failed(error)
    return {"status": "ok", "seconds": time.process_time() - began} | result


def _federated(simulation: Simulation) -> Result:
    runner = Runner(simulation)
    run = runner.run()
    history, key = run.history, "personal" if "personal" in run.final else run.metric
    return {
        "status": "diverged" if run.diverged else "stopped" if run.stopped else "ok",
        "message": run.diverged or run.stopped,
        "finished": run.server.round,
        "test": run.final,
        "validation": runner.scores["validation"],
        "curve": [[record["round"], record[key]] for record in history if key in record.get("evaluation", ())],
        "would_be_site_epsilon": run.final.get("would_be_site_epsilon"),
        "attacking": run.attackers,
        "timeline": timeline(history),
    }


def _both(simulation: Simulation, w: Array) -> dict[str, Scores]:
    held = {"test": simulation.data.test, "validation": simulation.data.validation}
    return {key: simulation.evaluator.scores(w, shards, []) for key, shards in held.items()}


def _pooled(simulation: Simulation) -> Result:
    """One model that sees as many rows as all the clients together, at its best on the validation rows."""
    setup, data = simulation.setup, simulation.data
    w, rows = simulation.model.vector(simulation.model.initial), np.sort(data.train.rows)
    steps, best = setup.local_steps and setup.local_steps * min(len(data.names), _MOST_ALONE), (-math.inf, w)
    for round in range(1, setup.rounds + 1):
        w = simulation.clients.train_on(rows, w, (setup.seed, round), local_steps=steps)
        if round % (setup.eval_every or 1) == 0 or round == setup.rounds:
            best = max(best, (simulation.evaluator.merit(w, data.validation.rows), w), key=lambda pair: pair[0])
    return _both(simulation, best[1])


def _alone(simulation: Simulation) -> Result:
    """Each site trains as much as it would have, on its own. The mean of their scores, and each on its own rows."""
    setup, test, evaluator = simulation.setup, simulation.data.test, simulation.evaluator

    def train(members: list[int], block: Clients) -> list[tuple[int, Array]]:
        w = block.start
        for _ in range(setup.rounds):
            w = block.train(w).w
        return list(zip(members, w, strict=True))

    start, clients = simulation.model.vector(simulation.model.initial), simulation.evaluated_clients[:_MOST_ALONE]
    models = [pair for pairs in simulation.clients.in_blocks(train, clients, start, 0, (setup.seed,)) for pair in pairs]
    each = [_both(simulation, w) for _, w in models]
    result: Result = {
        key: {evaluator.name: float(np.mean(values))}
        for key in each[0]
        if (values := [scores[key][evaluator.name] for scores in each if evaluator.name in scores[key]])
    }
    if result and (own := [(evaluator.look(w, rows), rows) for client, w in models if len(rows := test.of(client))]):
        result["own_rows"] = evaluator.personal_scores(*zip(*own, strict=True)).get("personal")
    return result
