"""The page in a real browser, and the files beside it."""

import csv
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import fedmeld as fm

NAMES = ["<script>alert(1)</script>", "=cmd|calc", '"><img src=//x>', "50% & $_\x1b", "oslo", "rome"]


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("comparison")
    sites = {name: (x := rng.normal(size=(60, 3)), np.where(x[:, 0] > 0, "<b>yes", "no")) for name in NAMES}
    strategies = ["mean", "quality({'=cmd|calc': 2, '50% & $_': 1}), mean", "krum(9)", "private_mean(1)"]
    fm.compare(sites, strategies=strategies, attacks="backdoor", attackers=[1, 2], rounds=3, jobs=1, output=folder)
    return folder


@pytest.fixture
def run(fedmeld, tmp_path, rng):
    server = fm.Server(np.zeros(5), checkpoints="run")
    for round in range(6):
        sizes = dict.fromkeys(NAMES, 1.0) | {NAMES[0]: np.nan, "rome": 40.0}
        server.step(
            [
                fm.Update(server.model + size * rng.normal(size=5), client=k, metrics={"=m": round})
                for k, size in sizes.items()
            ]
        )
        server.annotate(evaluation={"loss": 1 / (round + 1)})
    code, printed, _ = fedmeld("report", "run")
    assert (code, printed.splitlines()[0]) == (0, "2 clients need a look.")
    assert "since round 1, its updates are rejected: tensor" in printed
    assert "rome: since round 1, its updates are" in printed
    return tmp_path / "run" / "report"


def test_names_stay_text_in_every_file(comparison, run):
    with (run / "clients.csv").open(newline="", encoding="utf-8") as file:
        assert {row["client"] for row in csv.DictReader(file)} >= {"'=cmd|calc", NAMES[0], "50% & $_\\x1b"}
    assert r"'50\% \& \$\_'" in (comparison / "ranking.tex").read_text()
    figures = [*comparison.glob("figures/*.svg"), *run.glob("figures/*.svg")]
    tags = {element.tag.partition("}")[2] for path in figures for element in ElementTree.parse(path).iter()}
    assert (len(figures), tags) == (9, {"svg", "g", "path", "rect", "text", "title"})


def test_a_comparison_is_written_again_from_its_results(comparison, fedmeld, tmp_path):
    assert fedmeld("report", comparison, "-o", "again")[0] == 0
    assert (tmp_path / "again/report.html").read_bytes() == (comparison / "report.html").read_bytes()
    (tmp_path / "again/results.json").write_text('{"format": 1}')
    assert "damaged" in fedmeld("report", "again")[2]


@pytest.mark.filterwarnings("ignore:With .* clients a round")
@pytest.mark.parametrize(("strategy", "rounds"), [("private_mean(1)", 2), ("mean", 0)])
def test_a_run_that_names_no_client(strategy, rounds, fedmeld):
    server = fm.Server([0.0], strategy, checkpoints="run")
    for _ in range(rounds):
        server.step([fm.Update([1.0], client="secret")])
    code, printed, _ = fedmeld("report", "run")
    assert (code, "ε = 6.57" in printed) == (0, bool(rounds))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_pages_in_a_browser(comparison, run):
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        for folder, charts in ((comparison, 4), (run, 3)):
            page, events = browser.new_page(viewport={"width": 390, "height": 800}), []
            for event in ("console", "pageerror", "dialog", "request"):
                page.on(event, lambda what, events=events: events.append(getattr(what, "url", what)))
            page.goto((folder / "report.html").as_uri())
            drawn = page.locator(".chart:visible")
            assert drawn.count() == charts
            for chart in drawn.all():
                assert max(shape.bounding_box()["width"] for shape in chart.locator("path, rect").all()) > 50
            assert page.locator("text:visible", has_text=NAMES[0]).count()
            assert page.locator("script").count() == 1
            assert page.evaluate("document.documentElement.scrollWidth") == 390
            if folder == comparison:
                page.locator(".setting select").select_option(index=1)
                assert "2 attackers" in page.locator("#settings > :visible").inner_text()
            assert events == [(folder / "report.html").as_uri()]


@pytest.mark.filterwarnings("ignore:The run diverged")
@pytest.mark.parametrize(
    ("settings", "headline"),
    [
        ({"clients": 4, "strategy": "median", "attack": "sign_flip", "rounds": 8}, "1 client needs a look"),
        ({"clients": 10, "attack": "ipm(8)", "rounds": 8}, "The model is not learning, and 2 clients need a look"),
        ({"clients": 10, "partition": "dirichlet", "rounds": 8}, "No client stands out"),
    ],
)
def test_the_verdict_on_a_run(settings, headline, fedmeld):
    fm.simulate(**settings, checkpoints="run")
    assert fedmeld("report", "run")[1].startswith(headline)
