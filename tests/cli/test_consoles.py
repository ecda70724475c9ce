"""Every command prints on a console that is not UTF-8."""

import io
import sys
from pathlib import Path

import numpy as np
import pytest
import typer.main

from fedmeld.cli.main import app

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = ["breast_cancer", "--model", "linear", "--clients", "3", "--rounds", "1"]
GRID = ["--strategy", "mean", "--attack", "none", "--partition", "iid", "--seeds", "2", "--jobs", "1"]


@pytest.fixture(params=["cp1252", "cp437", "latin-1"])
def printed(request, fedmeld, monkeypatch):
    def run(*arguments):
        console = io.TextIOWrapper(io.BytesIO(), request.param, write_through=True)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", console)
            patch.setattr(sys, "stderr", console)
            code = fedmeld(*arguments)[0]
        text = console.buffer.getvalue().decode(request.param)
        assert code == 0, text
        return text

    return run


def test_our_own_words_need_no_escape(printed):
    helps = [printed(name, "--help") for name in typer.main.get_command(app).commands]
    ranking = printed("compare", *SMALL, *GRID).partition("Report:")[0]
    assert "\\" not in "".join([*helps, printed("list"), ranking])


def test_greek_letters_are_spelled_out(printed):
    spent = printed("privacy", "--rounds", "1", "--noise", "1").replace("ε", "epsilon").replace("δ", "delta")
    assert "epsilon = 4.3772 at delta = 1e-05" in spent
    assert "over 2 releases" in printed("inspect", FIXTURES / "format-1-private")


def test_names_that_the_console_lacks_stay_distinct(printed):
    for name in "東京", "大阪":
        np.save(name, np.ones(2))
    text = printed("aggregate", "東京.npy", "大阪.npy", "-o", "out.npy")
    assert r"\u6771\u4eac.npy" in text
    assert r"\u5927\u962a.npy" in text
