"""Our own parsers on mangled input: each gives a result or one of our errors. FUZZ=5000 runs longer."""

import copy
import json
import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import fedmeld as fm
from fedmeld.checkpoints.overview import overview
from fedmeld.checkpoints.snapshot import sealed, unsealed
from fedmeld.cli.settings import gathered
from fedmeld.comparison.grid import Grid
from fedmeld.data.tables import read_tables
from fedmeld.report.run_page import write_run
from fedmeld.simulation.setup import Setup
from fedmeld.simulation.simulation import Simulation

CASES = int(os.environ.get("FUZZ", "120"))
FIXTURE = Path(__file__).parent / "fixtures" / "format-1"
SCRAPS = [
    *"()[]{}'\"=,:;.-\\\n\0 #*",
    "1e999",
    "9" * 5000,
    "nan",
    "None",
    "true",
    "-1",
    "0",
    "\ud800",
    "1j",
    "b''",
    "...",
]
VALUES = [None, True, -1, 0, 1.5, 10**30, "", "x", [], [[]], ["x"], [1, 2], {}, {"a": None}]

pytestmark = pytest.mark.filterwarnings("ignore::fedmeld.errors.FedmeldWarning")


def mangled(text, cases=CASES):
    draw = random.Random(0)
    for _ in range(cases):
        result = text
        for _ in range(draw.randint(1, 3)):
            start = draw.randrange(len(result))
            result = result[:start] + draw.choice(SCRAPS) + result[start + draw.choice((0, 1, 1, 4)) :]
        yield result


def restructured(content, cases=CASES):
    """Copies of JSON with one value, at any depth, replaced or removed."""
    draw = random.Random(0)
    for _ in range(cases):
        holder = result = copy.deepcopy(content)
        while True:
            key = draw.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (holder[key] and isinstance(holder[key], dict | list) and draw.random() < 0.7):
                break
            holder = holder[key]
        holder.pop(key) if draw.random() < 0.2 else holder.__setitem__(key, draw.choice(VALUES))
        yield result


def test_strategy_text():
    text = "highest_quality(3, {'a': 2}), personal(['w', 0]), nnm(f=0.2), multi_krum(1, m=2), adam(lr=1e-2, cosine=9)"
    for case in mangled(text, 20 * CASES):
        try:
            strategy = fm.Strategy.parse(case)
        except fm.StrategyError:
            continue
        assert fm.Strategy.parse(str(strategy)) == strategy


def test_experiment_files(tmp_path):
    settings = {
        "data": "synthetic(0, 0)", "clients": 3, "partition": "iid", "model": "linear", "strategy": "median",
        "attack": "ipm", "attackers": 1, "metric": "f1", "sample": 3, "optimizer": "sgd", "ignore": [],
    }  # fmt: skip

    def toml(content):
        return "".join(f"{key} = {json.dumps(value)}\n" for key, value in content.items())

    for case in (*mangled(toml(settings)), *map(toml, restructured(settings))):
        (tmp_path / "run.toml").write_bytes(case.encode(errors="surrogatepass"))
        with suppress(fm.FedmeldError):
            Simulation(gathered(Setup, [str(tmp_path / "run.toml")], {}, ()))
        with suppress(fm.FedmeldError):
            gathered(Grid, [str(tmp_path / "run.toml")], {}, ())


@pytest.mark.slow
def test_tables(tmp_path):
    for case in mangled('site,dose,ward,y\na,1.5,"x, y",0\nb,"2,000.25",z,1\na,,z,1\n', CASES // 2):
        (tmp_path / "table.csv").write_bytes(case.encode(errors="surrogatepass"))
        with suppress(fm.DataError):
            assert not np.isinf(
                read_tables([tmp_path / "table.csv"], [], Setup(label="y", client="site")).features
            ).any()


def test_instructions():
    content, draw = (
        bytes(fm.Server({"a.w": [0.0], "b.w": [0.0]}, "scaffold, personal").instructions("0")),
        random.Random(0),
    )
    for _ in range(10 * CASES):
        place = draw.randrange(len(content))
        with suppress(fm.FedmeldError):
            told = content[:place] + bytes([draw.choice(b'0129"[]-,\xff')]) + content[place + 1 :]
            fm.Client().fit({"a.w": [0.0], "b.w": [0.0]}, [0], told, gradient=lambda model, _: model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["round-000002/metadata.json", "run.json", "history.jsonl"])
def test_checkpoint_metadata_whose_checksum_is_right(name, tmp_path):
    path = shutil.copytree(FIXTURE, tmp_path / "run") / name
    content = json.loads(path.read_text().splitlines()[-1]) if name.endswith("l") else unsealed(path)
    for case in restructured(content):
        path.write_bytes(json.dumps(case).encode() if name.endswith("l") else sealed(case))
        for read in (lambda folder: fm.Server.load(folder).model, overview, lambda f: write_run(f, tmp_path / "page")):
            with suppress(fm.FedmeldError):
                read(tmp_path / "run")
