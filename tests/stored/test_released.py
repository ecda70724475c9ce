"""What a release stored opens whole, and goes on as it would have under that release."""

import json
import shutil

import numpy as np
import pytest
from scenarios import FIXTURES, LATER, SCENARIOS

import fedmeld as fm


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {place: leaf for key, child in children for place, leaf in leaves(child, (*path, key)).items()}


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_format_1_goes_on(scenario, tmp_path):
    name = scenario.__name__
    expected = json.loads((FIXTURES / "format-1-expected.json").read_bytes())[name]
    found = scenario(shutil.copytree(FIXTURES / f"format-1-{name}", tmp_path / "copy"), LATER)
    assert leaves(found) == {
        place: pytest.approx(leaf, rel=1e-4, abs=1e-6) if isinstance(leaf, float) else leaf
        for place, leaf in leaves(expected).items()
    }


@pytest.mark.parametrize("name", ["private", "simulation", "clients/run", "flower/run", "module", "comparison"])
def test_format_1_gives_a_report(name, fedmeld, tmp_path):
    assert fedmeld("report", FIXTURES / f"format-1-{name}", "-o", "out")[0] == 0
    assert "</html>" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_a_stored_simulation_still_refuses_other_data(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1-simulation", tmp_path / "copy")
    with pytest.raises(fm.CheckpointError, match="has data = "):
        fm.simulate("digits", model="linear", checkpoints=folder, resume=True)


def test_a_run_resumes_though_its_model_would_be_refused_today(tmp_path):
    model = [np.ones((2, 3)), np.zeros(3), np.ones(3)]  # a bias and a scale, or a mean and a variance
    with pytest.raises(fm.StrategyError, match="trained="):
        fm.Server(model, "adam")
    fm.Server(model, "adam", trained=[2], checkpoints=tmp_path).close()
    assert fm.Server(model, "adam", checkpoints=tmp_path, existing="resume").layout.trained.size == 12
