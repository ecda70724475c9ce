"""The presets of syft-flwr's users."""

import json
from functools import partial

import numpy as np
import pytest
from federation import Node, aggregated, assert_close, initial, nodes
from safetensors.numpy import load_file

import fedmeld as fm


def saved(folder, round):
    layers = load_file(folder / f"parameters_round_{round}.safetensors")
    return [layers[f"layer_{place}"] for place in range(len(layers))]


def rounds_saved(folder):
    return sorted(int(path.stem.rpartition("_")[2]) for path in folder.glob("parameters_round_*"))


def test_each_rounds_file_holds_what_the_clients_got(face, tmp_path):
    start = [np.asfortranarray(initial()[0]), initial()[1]]
    outcome = face.run(partial(face.ours.FedAvgWithModelSaving, str(tmp_path)), start, clients := nodes(), 3)
    for round, model in enumerate([*(model for _, model in clients[0].got), outcome.model]):
        assert_close(saved(tmp_path, round), model, 0)


def test_a_resumed_run_adds_files_and_history_under_the_true_rounds(face, tmp_path):
    clients = [Node(k, lambda model, _: model, metrics={"accuracy": k / 4}, loss=float(k)) for k in (1, 3)]
    face.run(partial(face.ours.AdvancedCheckpointing, tmp_path), initial(), clients, 2)
    face.run(partial(face.ours.AdvancedCheckpointing, tmp_path, resume=True), initial(), clients, 4)
    assert rounds_saved(tmp_path) == [0, 1, 2, 3, 4]
    assert not list(tmp_path.rglob("previous-*"))
    metadata = json.loads((tmp_path / "metadata_round_4.json").read_text())
    assert metadata == {"round": 4, "timestamp": metadata["timestamp"], "num_parameters": 10}
    history = json.loads((tmp_path / "metrics_history.json").read_text())
    summary = [(e["round"], e["loss"], e["metrics"]["accuracy"], e["num_clients"]) for e in history]
    assert summary == [(round, 2, 0.5, 2) for round in (1, 2, 3, 4)]


def test_a_second_run_moves_the_first_ones_files_aside(face, tmp_path):
    first = face.run(partial(face.ours.AdvancedCheckpointing, tmp_path), initial(), nodes(), 3)
    face.run(partial(face.ours.AdvancedCheckpointing, tmp_path), initial(), nodes(), 1)
    (previous,) = tmp_path.glob("previous-*")
    assert (rounds_saved(tmp_path), rounds_saved(previous)) == ([0, 1], [0, 1, 2, 3])
    assert_close(saved(previous, 3), first.model, 0)
    assert len(json.loads((previous / "metrics_history.json").read_text())) == 3


def test_a_subclass_written_for_syft_flwr(face, tmp_path):
    made = []

    class Mine(face.ours.FedAvgWithModelSaving):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            self.metrics_history = []
            made.append(self)

        def _save_global_model(self, server_round, parameters):
            super()._save_global_model(server_round, parameters)
            np.save(self.save_path / f"mine{server_round}.npy", face.arrays(parameters)[0])

        def aggregate_evaluate(self, server_round, *results):
            self.metrics_history.append({"round": server_round, "mine": True})
            return super().aggregate_evaluate(server_round, *results)

    outcome = face.run(partial(Mine, save_path=tmp_path), initial(), nodes(), 2)
    np.testing.assert_array_equal(np.load(tmp_path / "mine2.npy"), outcome.model[0])
    assert made[0].metrics_history == [{"round": 1, "mine": True}, {"round": 2, "mine": True}]


@pytest.mark.parametrize("own", [lambda: [], lambda: {"loss": []}])
def test_a_history_that_a_subclass_keeps_in_its_own_form_is_left_alone(face, tmp_path, own):
    history = own()
    losses = history["loss"] if history else history

    class Mine(face.ours.AdvancedCheckpointing):
        def __init__(self, **keywords):
            super().__init__(tmp_path, **keywords)
            self.metrics_history = history

        def aggregate_evaluate(self, server_round, *results):
            losses.append(np.float32(server_round))
            return super().aggregate_evaluate(server_round, *results)

    face.run(Mine, initial(), nodes(), 2)
    assert losses == [1, 2]
    assert json.loads((tmp_path / "metrics_history.json").read_text()) == history


@pytest.mark.parametrize("name", ["Weighted", "Selective", "DP", "Robust", "Adaptive"])
def test_a_folder_in_the_place_of_a_presets_own_argument_is_refused(face, tmp_path, name):
    for folder in (tmp_path, str(tmp_path)):
        with pytest.raises(fm.StrategyError):
            getattr(face.ours, f"{name}FedAvg")(folder)


def test_adaptive_decays_the_move_and_not_the_model(face):
    clients = [Node(k, lambda model, _: [model[0] + 1]) for k in (1, 2)]
    outcome = face.run(partial(face.ours.AdaptiveFedAvg, initial_lr=0.5), [np.full(1, 100.0)], clients, 3)
    assert outcome.model[0] == pytest.approx(100 + 0.5 * (1 + 0.95 + 0.95**2))


def test_robust_trims_even_a_few_clients(face, tmp_path):
    strategy = face.ours.RobustFedAvg(trimmed_mean_ratio=0.1, save_path=tmp_path)
    assert aggregated(face, strategy, [[np.array([value])] for value in (1.0, 2.0, 1e9)])[0] == 2
    assert saved(tmp_path, 1)[0] == 2


def test_private_noise_has_the_stated_size(face):
    clients = [Node(k, lambda model, _: model) for k in range(1, 5)]
    with pytest.warns(UserWarning, match="swamp"):
        outcome = face.run(partial(face.ours.DPFedAvg, clip_norm=2.0), [np.zeros(40_000)], clients, 1)
    assert outcome.model[0].std() == pytest.approx(2.0 / 4, rel=0.03)


def test_personal_layers_are_not_averaged_and_plain_clients_are_pointed_out(face, caplog):
    outcome = face.run(partial(face.ours.PersonalizedFedAvg, [-1]), initial(), nodes(), 1)
    assert_close(outcome.model, [face.run(face.flowers.FedAvg, initial(), nodes(), 1).model[0], initial()[1]])
    assert "'personal' must run on the clients" in caplog.text
