"""Taking up a stored simulation, once it is known to be the same one."""

import json
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from fedmeld.errors import CheckpointError, FedmeldError
from fedmeld.kernels.threads import single_blas_thread
from fedmeld.server.server import Server
from fedmeld.simulation.identity import identities
from fedmeld.simulation.partitions import Partition
from fedmeld.simulation.simulation import Simulation
from fedmeld.simulation.store import StateLog, read_description
from fedmeld.specs.text import one
from fedmeld.steps.privacy import PrivateMean

COMPILER = sys.implementation.cache_tag
"""The digest of a user's code holds only for the Python that compiled it."""
_DIGEST = re.compile(r" #[0-9a-f]{16}")
_ROUNDING = 1e-3


def settings_of(simulation: Simulation) -> dict[str, Any]:
    setup = simulation.setup
    meant: dict[str, Any] = {"strategy": simulation.strategy, "attack": simulation.attack}
    meant["partition"] = setup.partition and one(setup.partition, Partition)
    return identities(setup.model_copy(update=meant))


def take_up(simulation: Simulation, folder: Path) -> None:
    """Give the simulation the stored server. Only `rounds` may differ from the stored settings."""
    description = read_description(folder)
    server = Server.load(folder, **simulation.callables())
    # The first release kept frozen parameters as buffers, and under privacy it froze those.
    former = simulation.strategy.with_settings(PrivateMean, freeze_buffers=True)
    if simulation.model.layout.frozen.size and server.strategy == former:
        simulation.strategy = former
    if simulation.strategy.continues(server.strategy):
        simulation.strategy = server.strategy
    stored, given = description["settings"], json.loads(json.dumps(settings_of(simulation)))
    if server.strategy == simulation.strategy and not _DIGEST.search(given["strategy"]):
        del given["strategy"]  # its text grows when a step gains a setting
    changed = [name for name, value in given.items() if name != "rounds" and stored.get(name, value) != value]
    recompiled = description.get("compiler") != COMPILER and "data" not in changed
    plainly = [name for name in changed if not (recompiled and _names(stored[name]) == _names(given[name]))]
    if plainly or (changed and not _repeats_last_round(simulation, server, folder)):
        name = (plainly or changed)[0]
        tried = "" if plainly else " Another Python stored it, and this code does not repeat its last round."
        raise CheckpointError(f"The run in {folder} has {name} = {stored[name]!r:.80}, not {given[name]!r:.80}.{tried}")
    simulation.resume(server)


def _names(value: Any) -> str:
    return _DIGEST.sub("", str(value))


def _repeats_last_round(simulation: Simulation, server: Server, folder: Path) -> bool:
    """Whether the code given makes the stored model from the one before it, and gives it the stored scores."""
    try:
        earlier = Server.load(folder, max(server.round - 1, 0), checkpoints=None, **simulation.callables())
        simulation.resume(earlier)
        simulation.clients.states = StateLog(folder).read(earlier.round) if simulation.keeps_state else {}
        vector = simulation.model.vector
        if not server.round:
            return np.allclose(vector(simulation.model.initial), vector(server.model))
        before, stored = vector(earlier.model), vector(server.model)
        with np.errstate(all="ignore"), single_blas_thread():
            earlier.step(simulation.replies().updates)
            scores = simulation.evaluator.scores(stored, simulation.data.test, [])
    except FedmeldError:
        return False
    recorded = (server.last_record or {}).get("evaluation", {})
    pairs = [(value, recorded[name]) for name, value in scores.items() if name in recorded]
    same_model = np.linalg.norm(vector(earlier.model) - stored) <= _ROUNDING * np.linalg.norm(stored - before)
    return bool(same_model) and all(np.isclose(*pair, rtol=_ROUNDING) for pair in pairs)
