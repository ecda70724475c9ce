"""The grid, its store, its workers and the ranking."""

import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from isolation import needs_ray, run_isolated

import fedmeld as fm
from fedmeld.comparison.cells import with_f

SMALL = {"clients": 8, "rounds": 4, "seeds": 2, "partitions": "iid", "model": "linear", "lr": 0.5, "jobs": 1}


def compared(**settings):
    return fm.compare(**{"output": None, "strategies": ["mean", "median"], "attacks": "ipm(20)"} | SMALL | settings)


def figures(comparison):
    return [(cell["strategy"], cell["attack"], cell["seed"], cell.get("test")) for cell in comparison.cells]


def test_the_ranking_is_by_the_worst_attack_and_a_cell_is_a_simulation():
    comparison = compared(attacks=["ipm(20)", "mimic"], attackers=2, strategies=["mean", "trimmed_mean"])
    best, mean = comparison.ranking
    assert (comparison.recommendation, comparison.leaders) == ("trimmed_mean(f=2)", [best])
    assert mean.worst == mean.by_attack["ipm(20)"] < 0.3 < 0.7 < best.worst < mean.clean
    settings = {"clients": 8, "rounds": 4, "model": "linear", "lr": 0.5, "validation_share": 0.15}
    runs = [fm.simulate(**settings, strategy="trimmed_mean(2)", attack="mimic", attackers=2, seed=k) for k in (0, 1)]
    assert best.by_attack["mimic"] == pytest.approx(np.mean([run.accuracy for run in runs]))
    baselines = comparison.baselines
    assert baselines["commonest class"] < 0.11 < baselines["each site alone"] < baselines["all data pooled"]


def test_choices_are_made_on_validation_rows(tmp_path):
    compared(output=tmp_path, lr=[0.001, 0.5])
    results = json.loads((tmp_path / "results.json").read_text())
    assert (fm.Comparison(results).ranking[0].strategy, fm.Comparison(results).ranking[0].lr) == ("median", 0.5)
    for cell in results["cells"]:
        if (cell["strategy"], cell["lr"]) == ("mean", 0.001):
            cell["validation"]["accuracy"] = 1.0
    best = fm.Comparison(results).ranking[0]
    assert (best.strategy, best.lr, best.worst < 0.3) == ("mean", 0.001, True)


def test_equals_cannot_be_told_apart_and_an_error_ranks_lowest_first():
    assert "cannot be told apart from" in str(compared(strategies=["median", "trimmed_mean(3)"]))
    errors = compared(data="diabetes", lr=0.1, rounds=8)
    assert [standing.strategy for standing in errors.leaders] == ["median"]
    assert max(errors.ranking[0].worst, errors.baselines["all data pooled"]) < 70 < errors.ranking[1].worst


@pytest.mark.parametrize(
    ("text", "filled"),
    [
        ("nnm, trimmed_mean", "nnm(f=3), trimmed_mean(f=3)"),
        ("nnm, trimmed_mean(0.2)", "nnm, trimmed_mean"),
        ("arc(1), nnm, median", "arc(f=1), nnm(f=3), median"),
    ],
)
def test_an_unset_f_follows_the_attackers(text, filled):
    assert str(with_f(fm.Strategy(text), 3)) == filled


def test_only_missing_damaged_or_stale_cells_run(tmp_path):
    def ran(**settings):
        before = {path: path.stat().st_ino for path in tmp_path.glob("cells/*")}
        compared(output=tmp_path, **settings)
        return sum(before.get(path) != path.stat().st_ino for path in tmp_path.glob("cells/*"))

    assert (ran(), ran(), ran(seeds=3), ran(rounds=3)) == (12, 0, 6, 12)
    for path in tmp_path.glob("cells/*"):
        path.write_text("{")
    assert ran() == 12

    def shifted(by):
        source = "class Shifted(fm.Rule):\n def combine(self, c, _): return c.matrix().mean(axis=0) + offset()\n"
        source += "import argparse, functools\n@functools.cache\ndef offset(): return options.by\n"
        source += f"options = argparse.Namespace(by={by})"
        exec(source, scope := {"fm": fm, "__name__": "__main__"})
        return ["mean", scope["Shifted"]()]

    assert (ran(strategies=shifted(0)), ran(strategies=shifted(0)), ran(strategies=shifted(1))) == (4, 0, 4)
    features, labels = np.random.default_rng(0).normal(size=(100, 2)), np.arange(100) % 2
    assert [ran(data=(x, labels)) for x in (features, features.copy(), features + 1)] == [12, 0, 12]


def test_trouble_in_a_cell_stops_nothing():
    comparison = compared(strategies=["krum(5)", "mean", "median"], attacks="scale(1e30)")
    assert [standing.strategy for standing in comparison.ranking] == ["median", "mean", "krum(5)"]
    assert "needs at least 13 clients" in str(comparison)
    assert comparison.ranking[1].diverged == 2


NOTEBOOK = """
import os, fedmeld as fm
class Halved(fm.Rule):
    by: float = 0.5
    def combine(self, cohort, context): return self.by * cohort.matrix().mean(axis=0)
class Fatal(fm.Rule):
    def combine(self, cohort, context): os._exit(1)
class Silent(fm.Attack):
    def forge(self, view): return 0 * view.own
settings = dict(clients=4, rounds=2, seeds=1, partitions="iid", attacks=[Silent()], output=None)
together = fm.compare(strategies=["halved(0.9)", Fatal(), "mean"], jobs=2, **settings)
alone = fm.compare(strategies=["halved(0.9)", "mean"], jobs=1, **settings)
assert [s.by_attack for s in together.ranking[:2]] == [s.by_attack for s in alone.ranking], together
print(together.ranking[2].failure)
"""


@pytest.mark.slow
def test_a_notebooks_own_steps_reach_the_workers_and_one_death_is_one_failure(python):
    assert "its process died" in python(NOTEBOOK)


def test_the_command_in_the_report_repeats_it(fedmeld, tmp_path):
    settings = {"strategies": ["mean", fm.Strategy("nnm, median")], "attackers": [1, 2], "seeds": [7], "lr": [0.1, 1]}
    first = compared(output="first", **settings)
    command = json.loads((tmp_path / "first/results.json").read_text())["command"]
    code, printed, _ = fedmeld(*shlex.split(command)[1:], "--jobs", 1)
    assert (code, figures(fm.Comparison.load("fedmeld-results"))) == (0, figures(first))
    assert f"fm.Server(model, {first.recommendation!r})" in printed


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy": "mean"}, "Did you mean 'strategies'"),
        ({"attacks": "alei"}, "Did you mean 'alie'"),
        ({"attackers": 8}, "must be honest"),
        ({"seeds": 10**9}, "the limit is"),
        ({"metric": "rmse"}, "does not suit"),
    ],
)
def test_bad_settings_fail_before_anything_runs(settings, message):
    with pytest.raises(fm.InvalidValueError, match=message):
        compared(**settings)


@pytest.mark.slow
@needs_ray
def test_a_ray_cluster_gives_the_same_table_though_a_worker_is_killed(tmp_path):
    printed = run_isolated([sys.executable, Path(__file__).with_name("ray_cluster.py")], cwd=tmp_path)
    assert "the same table from 2 nodes, after 1 kill" in printed
