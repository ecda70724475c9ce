"""The committed run in format 1 stays readable. Its values follow from `updates` by hand."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fedmeld as fm
from fedmeld.checkpoints.overview import overview
from fedmeld.checkpoints.snapshot import sealed, unsealed

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"


def updates(model):
    """The weighted mean moves every float by (1 · 4 + 3 · 8) / 4 = 7."""

    def moved(by):
        return {name: array + (1 if array.dtype.kind == "i" else by) for name, array in model.items()}

    return [
        fm.Update(moved(4), 1, "bern", {"loss": 1.0}),
        fm.Update(moved(8), 3, "oslo", {"loss": 3.0}),
        fm.Update(moved(np.nan), 1, "rome"),
    ]


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "run")


def values(server):
    return {name: array.tolist() for name, array in server.model.items()}


def expected(moved, rounds):
    return {
        "fc.weight": [[moved, 1 + moved], [2 + moved, 3 + moved]],
        "bn.weight": [1 + moved] * 2,
        "bn.running_mean": [7 * rounds] * 2,
        "bn.running_var": [1 + 7 * rounds] * 2,
        "bn.num_batches_tracked": rounds,
    }


def test_it_loads_whole_and_goes_on(run):
    server = fm.Server.load(run)
    assert (server.round, str(server.strategy)) == (2, "mean, momentum(beta=0.5)")
    assert values(server) == expected(7 + 10.5, 2)
    assert [array.dtype for array in server.model.values()] == [np.float32] * 4 + [np.int64]
    assert server.history == overview(run)["history"]
    for round, record in enumerate(server.history, 1):
        assert (record["round"], record["metrics"], record["evaluation"]) == (round, {"loss": 2.5}, {"accuracy": 0.5})
        assert (record["influence"], list(record["rejected"])) == ({"bern": 0.25, "oslo": 0.75}, ["rome"])
    server.step(updates(server.model))
    assert values(fm.Server.load(run)) == expected(7 + 10.5 + 12.25, 3)
    assert values(fm.Server.load(run, 1)) == expected(7, 1)


def amend(run, change):
    path = run / "round-000002/metadata.json"
    metadata = unsealed(path)
    change(metadata)
    path.write_bytes(sealed(metadata))


@pytest.mark.parametrize(
    "change",
    [
        lambda metadata: metadata["checksums"].pop("state.safetensors"),
        lambda metadata: metadata["container"][2].pop(),
        lambda metadata: metadata["settings"].update(keep={"last": 0}),
        lambda metadata: metadata.update(round=1),
        lambda metadata: metadata.update(strategy="mean"),
        lambda metadata: metadata.update(buffers=["bn.weight"]),
        lambda metadata: metadata.update(ledger=[{"noise_multiplier": 1, "sampling_rate": 2, "rounds": 1}]),
    ],
)
def test_metadata_that_does_not_fit_counts_as_damage(change, run):
    amend(run, change)
    with pytest.warns(fm.FedmeldWarning, match="Using round 1"):
        assert values(fm.Server.load(run)) == expected(7, 1)


def test_a_record_of_the_wrong_types_is_skipped_and_no_other_takes_its_notes(run):
    first, second = fm.Server.load(run).history
    (run / "history.jsonl").write_text(f"{json.dumps(first)}\n{json.dumps(second | {'norms': {'bern': 'x'}})}\n")
    with pytest.warns(fm.FedmeldWarning, match="lacks 1 of 2"):
        server = fm.Server.load(run)
    server.annotate(note=1)
    assert server.history == [first, {"round": 2, "note": 1}]


def test_a_device_that_this_machine_lacks_becomes_the_cpu(run):
    amend(run, lambda metadata: metadata["container"].__setitem__(2, ["cuda:99"] * 5))
    with pytest.warns(fm.FedmeldWarning, match="cuda:99"):
        server = fm.Server.load(run)
    assert (values(server), str(server.model["fc.weight"].device)) == (expected(17.5, 2), "cpu")


def test_a_file_that_cannot_be_opened_is_our_error(run):
    (run / "history.jsonl").unlink()
    (run / "history.jsonl").mkdir()
    for read in (fm.Server.load, overview):
        with pytest.raises(fm.CheckpointError, match="Cannot read"):
            read(run)
