"""Each role is treated alike through every interface.

The global model holds 1, and three clients hold 2, 3 and 7. Under `sgd(lr=2)`, a trained tensor becomes 7, a
statistic 4 and a counter 3.
"""

from collections import namedtuple
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import fedmeld as fm
from fedmeld.models.containers import flatten, form_of, rebuild

STRATEGY, SENT = "sgd(lr=2)", (2, 3, 7)
Pair = namedtuple("Pair", "kernel bias")


def full(value, shape=3):
    return np.full(shape, value, np.float32)


def weights(value):
    return {"w": np.arange(6, dtype="f4").reshape(2, 3) + value}


def batch_norm(value, statistic):
    return weights(value) | {"bn.running_mean": full(-statistic), "bn.running_var": full(statistic)}


def keras_list(value, statistic):
    return [weights(value)["w"], full(value), full(value - 1), full(1 - statistic), full(statistic)]


def tied(value):
    return (model := weights(value)) | {"again": model["w"]}


class Case(NamedTuple):
    build: object
    expected: object
    frozen: tuple = ()


CASES = {
    "statistic": Case(lambda v: batch_norm(v, v) | {"n": np.array(9)}, batch_norm(7, 4) | {"n": np.array(9)}),
    "unnamed statistic": Case(lambda v: keras_list(v, v), keras_list(7, 4)),
    "counter": Case(lambda v: weights(v) | {"n": np.array(v)}, weights(7) | {"n": np.array(3)}),
    "frozen": Case(lambda v: weights(v) | {"1": full(v)}, weights(7) | {"1": full(1)}, frozen=("1",)),
    "mask": Case(mask := lambda v: weights(v) | {"m": np.triu(full(-np.inf, (3, 3)), 1)}, mask(7)),
    "tied": Case(tied, tied(7)),
    "carried": Case(noted := lambda v: weights(v) | {"_extra_state": {"version": 2}, "note": None}, noted(7)),
    "named tuple": Case(pair := lambda v: Pair(weights(v)["w"], full(v)), pair(7)),
}


def mapped(function, *models):
    return rebuild(form_of(models[0]), map(function, *(flatten(model).tensors for model in models)))


def in_memory(start, sent, frozen, **_):
    return fm.aggregate(sent, STRATEGY, base=start, frozen=frozen)


def saved(folder, *models):
    for k, model in enumerate(models):
        arrays = flatten(model).tensors
        tensors = {id(array): torch.from_numpy(array) for array in arrays}  # so that a tie is saved as one
        torch.save(rebuild(form_of(model), (tensors[id(array)] for array in arrays)), folder / f"{k}.pt")
    return [folder / f"{k}.pt" for k in range(len(models))]


def from_files(start, sent, frozen, folder, **_):
    base, *files = saved(folder, start, *sent)
    return fm.aggregate(files, STRATEGY, base=base, frozen=frozen)


def command(start, sent, frozen, folder, fedmeld):
    base, *files = saved(folder, start, *sent)
    flags = [f"--frozen={pattern}" for pattern in frozen]
    code, _, complaint = fedmeld("aggregate", *files, "-o", "out.pt", "-s", STRATEGY, "--base", base, *flags)
    assert code == 0, complaint
    return torch.load(folder / "out.pt")


def stepped(updates):
    def run(start, sent, frozen, **_):
        server = fm.Server(start, STRATEGY, frozen=frozen)
        assert len(server.step(updates(start, sent)).accepted) == len(sent)
        return server.model

    return run


def deltas(start, sent):
    def less(new, old):
        return np.subtract(new, old, out=np.zeros_like(new), where=new != old)

    return [fm.Update(delta=mapped(less, model, start)) for model in sent]


def resumed(start, sent, frozen, folder, **_):
    with fm.Server(start, STRATEGY, frozen=frozen, checkpoints=folder / "run") as server:
        server.step([mapped(np.copy, start)])
    with fm.Server.load(folder / "run") as server:
        server.step(sent)
    return fm.Server.load(folder / "run", checkpoints=None).model


def flower(face, start, sent, frozen, **_):
    import federation

    face = getattr(federation, face)
    nodes = [federation.Node(k + 1, lambda *_, model=model: flatten(model).tensors) for k, model in enumerate(sent)]
    outcome = face.run(partial(face.ours.MeldStrategy, STRATEGY, frozen=frozen), flatten(start).tensors, nodes, 1)
    return rebuild(form_of(start), outcome.model)


INTERFACES = {
    "memory": in_memory,
    "files": from_files,
    "command": command,
    "list": stepped(lambda start, sent: sent),
    "generator": stepped(lambda start, sent: (model for model in sent)),
    "deltas": stepped(deltas),
    "bytes": stepped(lambda start, sent: [bytes(fm.Update(model)) for model in sent]),
    "resumed": resumed,
    "classic": partial(flower, "Classic"),
    "messages": partial(flower, "Messages"),
}
FLOWER = "classic", "messages"  # which carry only arrays
FILES = "files", "command"  # in which a named tuple would be pickled code


def table():
    for interface in INTERFACES:
        for role in CASES:
            if not (interface in FLOWER and role == "carried") and not (interface in FILES and role == "named tuple"):
                marks = [pytest.mark.slow] * (interface in FLOWER)
                yield pytest.param(role, interface, marks=marks)


@pytest.mark.parametrize(("role", "interface"), list(table()))
def test_a_role_through_an_interface(role, interface, tmp_path, fedmeld):
    build, expected, frozen = CASES[role]
    merged = INTERFACES[interface](build(1), list(map(build, SENT)), frozen, folder=tmp_path, fedmeld=fedmeld)
    got, wanted = flatten(merged), flatten(expected)
    assert got.names == wanted.names
    for tensor, right in zip(got.tensors, wanted.tensors, strict=True):
        assert_array_equal(tensor, right, strict=True)
    assert type(merged) is type(expected)
    if role == "carried":
        assert (merged["_extra_state"], merged["note"]) == ({"version": 2}, None)
    if role == "tied" and interface not in FLOWER:
        assert np.shares_memory(*got.tensors)
