"""The presets, and the defences that must hold with no setting given."""

import numpy as np
import pytest
import references
from numpy.testing import assert_allclose

import fedmeld as fm
from fedmeld.steps.solvers.eigen import principal_scores


def skewed(rng, count, size=300):
    """Deltas that share a little, and otherwise pull towards a few classes each."""
    mixes = rng.dirichlet([0.3] * 8, count)
    return (0.3 + mixes @ np.random.default_rng(1).normal(size=(8, size)) + rng.normal(0, 0.3, (count, size))) / 10


@pytest.mark.parametrize("count", [3, 5, 11, 40])
def test_robust_follows_its_definition_over_rounds(count, rng):
    server, memory = fm.Server(rng.normal(size=300), "robust"), {}
    for _ in range(6):
        x, before = skewed(rng, count) * rng.lognormal(0, 0.7, (count, 1)), server.model
        x[-1] *= -1
        server.step([fm.Update(before + row, client=f"{k:02}") for k, row in enumerate(x)])
        assert_allclose(server.model - before, references.screened_mean(x, memory), atol=1e-9)
    assert_allclose(fm.aggregate(before + x, "robust", base=before) - before, references.screened_mean(x), atol=1e-9)


@pytest.mark.parametrize("rank", [2, 200])
def test_axes_that_stand_out_are_found_among_many_rows(rank, rng):
    x = rng.normal(size=(150, rank)) * np.r_[60, 20, np.ones(rank - 2)] + 5
    left, values, _ = np.linalg.svd(x - x.mean(axis=0))
    assert_allclose(abs(principal_scores(x @ x.T, 10)[:, :-3:-1]), abs(left[:, :2] * values[:2]), atol=1e-3)


@pytest.mark.parametrize("count", [5, 21, 200])
@pytest.mark.parametrize("bad", [-1, 0.5, 1e30])
def test_one_merge_stays_in_a_tight_majority(bad, count, rng):
    x = 1 + rng.normal(0, 0.003, (count, 40))
    x[: count * 2 // 5] = bad * np.r_[np.ones(39), -1]
    assert np.abs(fm.aggregate(x, "robust", base=np.zeros(40)) - 1).max() < 0.03


def test_a_client_that_reverses_its_own_delta_is_found_by_its_response(rng):
    """In any one round its delta is as plausible as the others. Clients come and go meanwhile."""
    optima, server = rng.normal(size=(12, 50)), fm.Server(np.full(50, 3.0), "robust")
    for turn in range(14):
        model, signs = server.model, np.r_[-1, -1, np.ones(10)]
        report = server.step(
            [fm.Update(model + signs[k] * 0.1 * (optima[k] - model), client=str(k)) for k in range(12 - turn % 3)]
        )
    assert report.influence["0"] + report.influence["1"] < 1e-3


def test_equalise(rng):
    x = rng.normal(size=(8, 20)) * rng.lognormal(size=(8, 1))
    x[3] = 0
    assert_allclose(fm.aggregate(1 + x, "equalise", base=np.ones(20)), 1 + references.equalise(x).mean(axis=0))
    assert_allclose(fm.aggregate([[1.0, 0.0], [0.0, 1e9]], "equalise", base=[0.0, 0.0]), [0.5, 0.5])


def test_few_sites_counts_the_server_as_a_member(rng):
    own, x = rng.normal(size=30), rng.normal(size=(5, 30)) * rng.lognormal(0, 5, (5, 1))
    server = fm.Server(np.zeros(30), "few_sites", trusted_update=lambda model: model + own)
    server.step(list(x))
    assert_allclose(before := server.model, references.anchored_mean(x, own))
    server.step([before - own, before])
    assert_allclose(server.model - before, own)


def test_few_sites_drops_a_client_that_agrees_only_by_reversing_another(rng):
    ours, theirs = rng.normal(size=(2, 50))
    server = fm.Server(rng.normal(size=50), "few_sites", trusted_update=lambda model: model + 0.1 * (ours - model))
    admitted = []
    for _ in range(60):
        model = server.model
        admitted.append(server.step([model - 0.1 * (theirs - model)]).influence["0"] > 0)
    assert not any(admitted[5:])
    assert_allclose(server.model, ours, atol=0.02)


def accuracy(model):
    """Like a classifier's, it ignores the scale, and cannot fall far below that of an untrained model."""
    return 0.1 + max(0.5 * model[0] / (np.linalg.norm(model) or 1), -0.05)


@pytest.mark.parametrize("arrive", [list, iter])
@pytest.mark.parametrize("strategy", ["gate", "attention"])
@pytest.mark.parametrize("bad", [[[-10, 0]] * 2, [[1e6, 1e6]], [[0, 1e30]]])
def test_validation_holds_from_the_first_round(bad, strategy, arrive):
    server = fm.Server(np.zeros(2), strategy, validate=accuracy)
    server.step(arrive(list(np.array([[1, 1], [1, -1], [1, 0], *bad], float))))
    assert 0.7 < server.model[0] < 2.1
    assert abs(server.model[1]) < 2


def test_the_gate_needs_no_majority_in_the_first_round():
    server = fm.Server(np.zeros(2), "gate", validate=accuracy)
    report = server.step(list(np.array([[1.0, 0], [-10, 0], [-10, 0]])))
    assert server.model.tolist() == [1, 0]
    assert "below the best, 0.6" in report.rejected["1"]


def test_under_privacy_the_gate_judges_each_client_alone():
    assert fm.Strategy("gate, private_mean(1)").filters == (fm.Gate(compare=False),)


@pytest.mark.parametrize(("preset", "began"), [("robust, sgd(0.5)", "arc, caf, sgd(0.5)"), ("few_sites", "fltrust")])
def test_a_stored_run_keeps_what_its_preset_meant(preset, began, tmp_path, caplog):
    given = {"checkpoints": tmp_path / "server", "existing": "resume", "trusted_update": lambda model: model + 1}
    for strategy in began, preset:
        server = fm.Server(np.zeros(2), strategy, **given)
        server.step([server.model + k for k in (1, 2, 3)])
        server.close()
    assert (server.strategy, server.round) == (fm.Strategy(began), 2)
    assert "goes on with the steps that it began with" in caplog.text
    with pytest.raises(fm.CheckpointError, match="its strategy is"):
        fm.Server(np.zeros(2), "median", **given)

    settings = {"model": "linear", "clients": 5}
    fm.simulate(strategy=began, rounds=1, checkpoints=tmp_path / "run", **settings)
    resumed = fm.simulate(strategy=preset, rounds=2, checkpoints=tmp_path / "run", resume=True, **settings)
    np.testing.assert_equal(resumed.model, fm.simulate(strategy=began, rounds=2, **settings).model)
