"""The contract that every step keeps, as checks for your own tests. Ours pass the same ones."""

import tempfile
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from fedmeld.errors import FedmeldWarning
from fedmeld.models.tensors import Array
from fedmeld.round.release import Report
from fedmeld.round.update import Update
from fedmeld.server.server import Server
from fedmeld.steps.base import Optimizer
from fedmeld.steps.privacy import PrivateMean
from fedmeld.strategy import Strategy, StrategyLike

Tensors = dict[str, Array]

CLIENTS = tuple(str(number) for number in range(11))
"""The names that the checks use. A step that looks clients up must know some of them."""


def check_step(step: StrategyLike) -> None:
    """Run every check on a step, or a whole strategy. Raises `AssertionError`, naming the broken promise."""
    strategy = Strategy.of(step)
    if getattr(strategy.rule, "insecure_noise_seed", 0) is None:
        raise AssertionError("Give private_mean an insecure_noise_seed: the checks repeat rounds.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FedmeldWarning)
        for check in CHECKS:
            if not check(strategy):
                raise AssertionError(f"{strategy} breaks the contract: {check.__doc__}")


def new_server(strategy: Strategy, columns: int = 7, **callables: Any) -> Server:
    """A server for a small model with two trained tensors and a counter."""
    rng = np.random.default_rng(0)
    model = {"w": rng.standard_normal((5, columns), np.float32), "b": np.zeros(3, np.float32), "n": np.array(0)}
    return Server(model, strategy, population=len(CLIENTS), **CALLABLES | callables)


def _stepped(model: Tensors, noise: Callable[[tuple[int, ...]], Any]) -> Tensors:
    return {
        name: array + 1 if name == "n" else (array + noise(array.shape)).astype(array.dtype)
        for name, array in model.items()
    }


CALLABLES: dict[str, Any] = {
    "validate": lambda model: -1e-3 * float(np.abs(model["b"], dtype=np.float64).mean()),
    "trusted_update": lambda model: _stepped(model, lambda _: 0.1),
}
"""The callables of `new_server`, to give again to `Server.load`."""


def honest_updates(server: Server) -> list[Update]:
    """Replies from the invited clients that depend only on the server's round and model."""
    model, updates, usual = server.model, [], {"steps": 5, "lr": 0.1, "lost_state": 0}
    extras = {
        name: usual.get(name, min(max(1, extra.least), extra.most)) for name, extra in server.strategy.extras.items()
    }
    for name in server.select(CLIENTS):
        rng = np.random.default_rng([server.round, int(name)])
        trained = _stepped(model, lambda shape, rng=rng: rng.normal(0.1, 0.1, shape))  # type: ignore[misc]
        updates.append(Update(trained, 1 + int(name), name, {"loss": rng.random()}, extras=extras))
    return updates


def _run(server: Server, rounds: int, arrange: Callable[[list[Update]], Iterable[Update]] = list) -> Array:
    for _ in range(rounds):
        server.step(arrange(honest_updates(server)))
    return _vector(server)


def _vector(server: Server) -> Array:
    return np.concatenate([server.model["w"].ravel(), server.model["b"]])


def _with_models(server: Server, change: Callable[[int, Tensors], Tensors]) -> Report:
    updates = honest_updates(server)
    return server.step([replace(update, model=change(place, update.model)) for place, update in enumerate(updates)])


def _reads_back(strategy: Strategy) -> bool:
    """its text must parse to an equal strategy."""
    return Strategy.parse(str(strategy)) == strategy == Strategy.parse(strategy.text(defaults=True))


def _repeats(strategy: Strategy) -> bool:
    """the same updates, in any order, must give the same bits. Draw random numbers from context.rng()."""
    return np.array_equal(_run(new_server(strategy), 3), _run(new_server(strategy), 3, lambda updates: updates[::-1]))


def _resumes(strategy: Strategy) -> bool:
    """a saved and loaded run must go on with the same bits. Keep all state in context.state, or in slots."""
    whole, first_half = _run(new_server(strategy), 4), new_server(strategy)
    _run(first_half, 2)
    with tempfile.TemporaryDirectory() as folder:
        first_half.save(folder)
        return np.array_equal(whole, _run(Server.load(folder, checkpoints=None, **CALLABLES), 2))


def _streams(strategy: Strategy) -> bool:
    """a generator of updates must give what a list does. Is per_client true of it?"""
    return np.allclose(_run(new_server(strategy), 3), _run(new_server(strategy), 3, iter), rtol=1e-5, atol=1e-5)


def _slices(strategy: Strategy) -> bool:
    """an elementwise optimiser must move each coordinate the same, whichever others it is given."""
    optimizer: Optimizer | None = strategy.optimizer
    if not optimizer or not optimizer.elementwise:
        return True
    delta = np.random.default_rng(0).standard_normal(10)
    whole, part = (
        optimizer.direction(delta[:size].copy(), {slot: np.zeros(size) for slot in optimizer.slots}, 0)
        for size in (10, 4)
    )
    return np.allclose(whole[:4], part)


def _reports(strategy: Strategy) -> bool:
    """influence must be shares of the accepted clients that sum to one."""
    report = _with_models(new_server(strategy), lambda _, model: model)
    return list(report.influence) == report.accepted and abs(sum(report.influence.values()) - 1) < 1e-9


def _rests(strategy: Strategy) -> bool:
    """when nobody changes the model, it must stay as it is."""
    server = new_server(strategy, trusted_update=lambda model: model)
    before = _vector(server)
    _with_models(server, lambda *_: server.model)
    return isinstance(strategy.rule, PrivateMean) or np.allclose(before, _vector(server), rtol=1e-6, atol=1e-7)


def _survives_nan(strategy: Strategy) -> bool:
    """one client that sends NaN must be rejected without stopping the round."""
    server = new_server(strategy)
    last = len(honest_updates(server)) - 1
    report = _with_models(server, lambda place, model: _stepped(model, lambda _: np.nan) if place == last else model)
    return len(report.rejected) == 1 and bool(np.isfinite(_vector(server)).all())


def _withstands(strategy: Strategy) -> bool:
    """as many clients as report.f claims must not move the model far, however large their values."""
    server = new_server(strategy)
    report, before = _with_models(new_server(strategy), lambda _, model: model), _vector(server)
    honest = len(report.accepted) - report.f
    _with_models(server, lambda place, model: _stepped(model, lambda _: 1e30) if place >= honest else model)
    return bool(np.abs(_vector(server) - before).max() < 1e3)


CHECKS = (_reads_back, _repeats, _resumes, _streams, _slices, _reports, _rests, _survives_nan, _withstands)
