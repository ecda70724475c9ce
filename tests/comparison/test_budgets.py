"""`compare --epsilon`."""

import pytest

import fedmeld as fm
from fedmeld.comparison.budgets import private_strategies
from fedmeld.comparison.grid import Grid


def test_only_the_kinds_that_fit_a_strategy_are_tried():
    def kinds(strategy, **settings):
        return {form.kind for form in private_strategies(Grid(strategies=strategy, epsilon=3, **settings)).values()}

    assert kinds("uniform(3), fedprox, mean, adam") == {"record", "site"}
    assert kinds("median") == kinds("scaffold") == {"record"}
    assert kinds("mean", train=print) == {"site"}


@pytest.mark.slow
def test_score_is_drawn_against_epsilon_and_the_advice_keeps_to_the_strictest(fedmeld, tmp_path):
    flags = "--model linear --clients 4 --rounds 3 --batch-size 64 --lr 0.5 --seeds 1 --partition iid --jobs 1"
    code, printed, _ = fedmeld("compare", "breast_cancer", "--epsilon", "0.5,2", *flags.split())
    comparison = fm.Comparison.load("fedmeld-results")
    assert (code, len(comparison.ranking)) == (0, 9)
    for standing in (standing for standing in comparison.ranking if standing.strategy != "mean"):
        cost = min(standing.would_be_record_epsilon, standing.would_be_site_epsilon)
        assert cost == pytest.approx(0.5 if "epsilon=0.5" in standing.strategy else 2, rel=0.01)
    assert "epsilon=0.5" in comparison.recommendation
    page = (tmp_path / "fedmeld-results/report.html").read_text(encoding="utf-8")
    for words in ("the server included", "must be trusted", "at ε = 2"):
        assert words in printed
        assert words in page
    assert "no privacy" in (tmp_path / "fedmeld-results/figures/score-against-epsilon.svg").read_text(encoding="utf-8")
