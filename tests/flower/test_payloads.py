"""Broken and hostile replies."""

import io
import pickle
import tracemalloc
from unittest.mock import Mock

import ml_dtypes
import numpy as np
import pytest
from federation import OK, Classic, Messages, aggregated, assert_close, blob
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import EvaluateRes, FitRes

from fedmeld import ModelError
from fedmeld.flower.blobs import encoded, view

GOOD = [np.ones(3)]


def with_header(text, body=b""):
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode() + body


def claiming(shape, descr="'<f8'", body=b""):
    return with_header(f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}", body)


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f4", "f8", "i8", "u1", "?", ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_blobs_agree_with_numpy(dtype, shape):
    array = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    assert encoded(array) == blob(array)
    for given in (array, array.T):
        read = view(content := blob(given))
        assert (read.dtype, read.shape, read.tobytes()) == (given.dtype, given.shape, given.tobytes())
        assert read.base is content


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (claiming((10**6, 10**6)), "claims the shape"),
        (claiming((0, 10**30)), "impossible shape"),
        (claiming((-1, -1), body=bytes(8)), "negative"),
        (claiming((3,), "'O'", pickle.dumps(GOOD)), "pickled objects"),
        (claiming((3,), "'<c8'", bytes(24)), "complex64"),
        (claiming((3,), "'<U2'", bytes(24)), "not real numbers"),
        (claiming((3,), "[('a', '<f8', (10**9,))]"), "damaged"),
        (with_header("(" * 900), "damaged"),
        (with_header(" " * 5000), "limit of 1024 bytes"),
        (blob(GOOD[0])[:-1], "has 23 bytes"),
        (pickle.dumps(GOOD[0]), "not in .npy"),
        (b"", "not in .npy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_blob_is_rejected_with_its_cause(face, payload, cause):
    strategy = face.ours.FedAvg()
    assert_close(aggregated(face, strategy, [[payload], GOOD, GOOD]), GOOD, 0)
    (reason,) = strategy.meld_server.last_record["rejected"].values()
    assert cause in reason


def test_an_unaligned_blob_is_read(face):
    assert_close(aggregated(face, face.ours.FedMedian(), [[claiming("(3,) ", body=GOOD[0].tobytes())]] * 3), GOOD, 0)


MANY = dict.fromkeys(map(str, range(1001)), 1.0)


@pytest.mark.parametrize(
    ("tensors", "weight", "metrics", "cause"),
    [
        ([blob(GOOD[0])] * 10**6, 1, {}, "1000000 tensors, and may have from 1 to"),
        ([], 1, {}, "0 tensors"),
        (["text"], 1, {}, "not in .npy"),
        (None, "5", {}, "weight"),
        (None, 10**400, {}, "weight"),
        (None, 1, MANY, "limit of 1000 metrics"),
        (None, 1, {"k" * 10**6: 1}, "at most 200 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_classic_result(tensors, weight, metrics, cause):
    results, _ = Classic.replies([GOOD] * 3, [1, 1, weight])
    results[2][1].metrics = metrics
    if tensors is not None:
        results[2][1].parameters.tensors = tensors
    model, figures = Classic.ours.FedAvg().aggregate_fit(1, results, [])
    assert_close(Classic.arrays(model), GOOD, 0)
    assert cause in figures["rejections"]


@pytest.mark.parametrize("metrics", [None, [1], Mock()])
def test_a_unit_tests_stand_ins_for_results_need_no_metrics(metrics):
    def results(field, values):
        return [(Mock(), Mock(num_examples=1, metrics=metrics, **{field: value})) for value in values]

    strategy, models = Classic.ours.FedAvg(), [Classic.model([np.full(2, value)]) for value in (1.0, 3.0)]
    assert_close(Classic.arrays(strategy.aggregate_fit(1, results("parameters", models), [])[0]), [np.full(2, 2)], 0)
    assert strategy.aggregate_evaluate(1, results("loss", [1.0, 3.0]), []) == (2, {})


def huge_record():
    record, array = ArrayRecord(), Array(GOOD[0])
    record.update(dict.fromkeys(map(str, range(100_001)), array))
    return record


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (lambda: {"arrays": huge_record()}, "may have from 1 to 100000"),
        (lambda: {"arrays": ConfigRecord()}, "0 ArrayRecords"),
        (lambda: {"arrays": Messages.model({"other": GOOD[0]})}, "lacks tensor '0'"),
        (lambda: {"m": MetricRecord({"rows": 1})}, "has the weight 'num-examples'"),
        (lambda: {"m": MetricRecord({"num-examples": [1, 2]})}, "its weight must be"),
        (lambda: {"m": MetricRecord({"num-examples": 1, "x": [0] * 100_001})}, "limit of 100000 values"),
        (lambda: {name: ConfigRecord() for name in MANY}, "limit of 1000 records"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message(changes, cause):
    (replies,), strategy = Messages.replies([GOOD] * 3, [1] * 3), Messages.ours.FedAvg()
    replies[0].content.update(changes())
    assert_close(Messages.arrays(strategy.aggregate_train(1, replies)[0]), GOOD, 0)
    (reason,) = strategy.meld_server.last_record["rejected"].values()
    assert cause in reason


def test_odd_metrics_spoil_no_mean():
    odd = [
        {"a": 1.0, "b": [1.0, 2.0]},
        {"a": 3, "b": [3, 4]},
        {"a": np.nan, "b": [1.0]},
        {"a": [2.0], "b": [np.inf] * 2},
    ]
    replies = [Message(RecordDict({"m": MetricRecord({"num-examples": 1} | one)}), 1, "evaluate") for one in odd]
    assert dict(Messages.ours.FedAvg().aggregate_evaluate(1, replies)) == {"a": 2, "b": [2, 3]}
    results = [(None, EvaluateRes(OK, loss, 1, {"a": a})) for loss, a in [(1.0, 1), (3.0, b"x"), ("4", 9), (None, 9)]]
    assert Classic.ours.FedAvg().aggregate_evaluate(1, results, []) == (2, {"a": 1})


def test_nothing_at_all():
    assert Classic.ours.FedAvg().aggregate_fit(1, [], []) == (None, {})
    assert Classic.ours.FedAvg().aggregate_evaluate(1, [], []) == (None, {})
    assert Messages.ours.FedAvg().aggregate_train(1, []) == (None, None)
    assert Messages.ours.FedAvg().aggregate_evaluate(1, []) is None


PIECES = [b"(", b")", b",", b"-", b"9" * 20, b"'O'", b"True", b"[", b"{", b"'V2'", b"1e9", b"\\", b"\x00", b"L", b"0"]


def mutated(rng):
    array = np.ones(rng.integers(0, 4, rng.integers(0, 4)), rng.choice(["f2", "f4", "f8", "i8", "?"]))
    content = bytearray(blob(array))
    for _ in range(rng.integers(1, 4)):
        place, piece = rng.integers(0, 80), PIECES[rng.integers(len(PIECES))] if rng.random() < 0.6 else rng.bytes(1)
        content[place : place + (len(piece) if rng.random() < 0.9 else rng.integers(0, 9))] = piece
    return bytes(content)


def check_blob(content):
    """Either a clear refusal, or what NumPy reads."""
    try:
        array = view(content)
    except ModelError:
        return False
    theirs = np.load(io.BytesIO(content))
    assert (array.shape, array.tobytes()) == (theirs.shape, theirs.tobytes())
    return True


ODD = [None, True, -1, 0, 2.5, np.nan, np.inf, 10**400, "", "x\ny", "\ud800", b"x", [1], [[1], 2], {}, np.ones(2)]
KEYS = ["loss", "name", "fedmeld.name", "fedmeld.steps", "fedmeld.lr", "fedmeld.lost_state", "accepted", ""]


def check_round(rng):
    """Whatever one client sends, the round ends with a finite model."""
    text = rng.choice(["mean", "median", "fednova", "scaffold", "highest_loss(1.0)"])
    strategy = Classic.ours.MeldStrategy(str(text), initial_parameters=Classic.model(GOOD))
    work = {"fedmeld.steps": 1.0, "fedmeld.lr": 0.1, "loss": 1.0}
    metrics = work | {KEYS[k]: ODD[rng.integers(len(ODD))] for k in rng.integers(0, len(KEYS), 2)}
    weight = ODD[rng.integers(len(ODD))] if rng.random() < 0.3 else 1
    results = [(None, FitRes(OK, Classic.model([mutated(rng)] if rng.random() < 0.3 else GOOD), weight, metrics))]
    results += [(None, FitRes(OK, Classic.model(GOOD), 1, work)) for _ in range(3)]
    assert_close(Classic.arrays(strategy.aggregate_fit(1, results, [])[0]), GOOD)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::SyntaxWarning")
def test_fuzzing(rng):
    tracemalloc.start()
    read = sum(check_blob(mutated(rng)) for _ in range(1500))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < read < 1500
    assert peak < 20e6
    for _ in range(200):
        check_round(rng)
