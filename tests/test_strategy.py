"""The text form, the slots, and how f is resolved."""

import pickle

import numpy as np
import pytest

import fedmeld as fm
from fedmeld.round.tolerance import plan


@pytest.mark.parametrize(
    "text",
    [
        "nnm(f=2), trimmed_mean(f=2), adam(lr=0.01)",
        " NNM(2),Trimmed-Mean(F=2),\n ADAM(1e-2), ",
        "nnm(f=2), TrimmedMean(f=2, weighted=false), adam(bias-correction=False)",
    ],
)
def test_text_ignores_case_hyphens_and_spacing(text):
    strategy = fm.Strategy(fm.NNM(f=2), fm.TrimmedMean(f=2), fm.Adam(lr=0.01))
    assert fm.Strategy.parse(text) == strategy == pickle.loads(pickle.dumps(strategy))
    assert hash(fm.Strategy.parse(text)) == hash(strategy)


def test_names_in_quotes_stay_as_they_are():
    strategy = fm.Strategy(fm.Quality({'st-olav\'s "east"': 2, 7: 0.5}))
    assert fm.Strategy.parse(str(strategy)).filters[0].scores == {'st-olav\'s "east"': 2, "7": 0.5}


def test_the_rule_defaults_to_the_mean():
    assert str(fm.Strategy("clip(1), adam")) == "clip(norm=1.0), mean, adam"
    assert fm.Strategy("FedAvg") == fm.Strategy() == fm.Strategy(fm.Mean())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("medain", "Did you mean 'median'"),
        ("adam(lrr=1)", "Did you mean 'lr'"),
        ("krum(f=0.5)", "share below 0.5"),
        ("krum(f=2.0)", "count such as 2"),
        ("krum(f=-1)", "count such as 2"),
        ("krum(f=True)", "count such as 2"),
        ("krum(1, 2)", "krum takes f"),
        ("krum(f=1, F=2)", "Cannot read"),
        ("adam(lr=1e999)", "finite"),
        ("private_mean", "needs the argument clip"),
        ("private_mean(1, epsilon=1)", "both epsilon and rounds"),
        ("krum(f=open('x', 'w'))", "plain values"),
        ("os.getcwd()", "Cannot read"),
        ("", "Cannot read"),
        ("nnm median", "Cannot read"),
        ("mean] + [mean", "Cannot read"),
        ("(" * 5000, "Cannot read"),
        ("mean," * 300_000, "at most"),
        ("robust(f=2)", "takes no arguments"),
        ("median, krum", "one rule"),
        ("median, nnm", "nnm must come before median"),
        ("mean, adam, sgd", "one optimiser"),
        ("quality({'a': 2}), median", r"median ignores\. Use median\(weighted=True\)"),
        ("cap_weights(0.5), private_mean(1)", "looks across clients"),
        ("quality({'a': 2}), private_mean(1)", "private_mean ignores"),
        ("nnm, private_mean(1)", "looks across clients"),
        ("clip(quantile=0.5), private_mean(1)", "looks across clients"),
        ("highest_loss(3), private_mean(1)", "breaks privacy"),
        ("bucketing, monna(trusted='a')", "cannot follow bucketing"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_text_says_why(text, message):
    with pytest.raises(fm.StrategyError, match=message):
        fm.Strategy.parse(text)


def test_steps_and_strategies_are_frozen():
    with pytest.raises(ValueError, match="frozen"):
        fm.Krum(f=1).f = 2
    with pytest.raises(AttributeError, match="frozen"):
        fm.Strategy().rule = fm.Median()


@pytest.mark.parametrize(
    ("strategy", "size", "counts"),
    [
        ("trimmed_mean(f=0.29)", 100, (29,)),
        (fm.TrimmedMean(f=np.float32(0.29)), 100, (29,)),
        (fm.TrimmedMean(f=np.int64(3)), 100, (3,)),
        ("trimmed_mean", 3, (1,)),
        ("trimmed_mean", 2, (0,)),
        ("trimmed_mean(f=0.0)", 9, (0,)),
        ("krum(f=0.1)", 4, (0,)),
        ("krum", 10, (3,)),
        ("bulyan", 15, (3,)),
        ("nnm, krum(f=2)", 20, (2, 2)),
        ("nnm, trimmed_mean", 20, (4, 4)),
        ("nnm, median", 20, (9, None)),
        ("nnm, bulyan", 20, (4, 4)),
        ("arc, bucketing(2), krum", 21, (4, None, 4)),
    ],
)
def test_f_is_resolved_against_the_whole_chain(strategy, size, counts):
    assert plan(fm.Strategy(strategy), size) == counts


def test_too_few_clients_counts_through_bucketing():
    with pytest.raises(fm.RoundError, match="at least 13 clients"):
        plan(fm.Strategy("bucketing(2), krum(f=2)"), 12)
