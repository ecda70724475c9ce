"""What a metric's values and a table's codes mean is known or asked for, and never guessed."""

import numpy as np
import pytest
from sklearn import metrics

import fedmeld as fm
from fedmeld.data.reading import read_source
from fedmeld.simulation.setup import Setup
from fedmeld.simulation.simulation import Simulation


def negated_error(labels, predictions):
    return -np.abs(labels - predictions).mean()


def miss_rate(labels, predictions):
    return np.mean(labels != predictions)


def bias(labels, predictions):
    return abs(np.mean(labels - predictions))


@pytest.mark.parametrize(
    ("data", "metric", "sign"),
    [
        ("diabetes", negated_error, 1), ("diabetes", metrics.r2_score, 1), ("diabetes", metrics.max_error, -1),
        ("diabetes", bias, -1), ("diabetes", "rmse", -1), ("digits", miss_rate, -1),
        ("digits", metrics.cohen_kappa_score, 1), ("breast_cancer", metrics.brier_score_loss, -1),
        ("breast_cancer", metrics.roc_auc_score, 1),
    ],
)  # fmt: skip
def test_a_functions_direction_is_measured(data, metric, sign):
    assert Simulation(Setup(data=data, metric=metric, model="linear")).evaluator.sign == sign


def test_the_direction_of_a_number_from_evaluate_is_asked_for():
    def evaluate(model, features, labels):
        return {"perplexity": float(np.abs(model["0.weight"]).sum()) + len(labels)}

    settings = {"model": "linear", "clients": 3, "rounds": 1, "evaluate": evaluate}
    assert fm.simulate("breast_cancer", **settings).final.keys() == {"perplexity", "clients_mean"}
    final = fm.simulate("breast_cancer", better="lower", **settings).final
    assert final["clients_worst"] >= final["clients_mean"]
    for call in (lambda: fm.simulate(strategy="gate", **settings), lambda: fm.compare(output=None, **settings)):
        with pytest.raises(fm.InvalidValueError, match="better='higher' or better='lower'"):
            call()


def read(folder, *files, **settings):
    paths = [folder / f"{k}.csv" for k in range(len(files))]
    for path, codes in zip(paths, files, strict=True):
        path.write_text("code;x;y\n" + "".join(f"{code};{k};{k % 2}\n" for k, code in enumerate(codes * 9)))
    return read_source(Setup(data=paths, label="y", **settings))


@pytest.mark.parametrize("form", ["{}.0", "{},0", "{}.00", " {}.0 "])
def test_a_code_is_the_same_with_and_without_decimals(form, tmp_path):
    plain, other = ["3", "-1", "10"], [form.format(code) for code in (3, -1, 10)]
    np.testing.assert_array_equal(
        *(read(tmp_path, plain, codes, categories="code").features for codes in (plain, other))
    )
    assert read(tmp_path, plain, other, client="code").site_names == ["-1", "10", "3"]


def test_codes_that_one_file_tells_apart_stay_apart(tmp_path):
    codes = ["250", "250.0", "250.00", "1.1", "1.10"]
    assert read(tmp_path, codes, codes[:2], categories="code").features.shape[1] == len(codes) + 1
