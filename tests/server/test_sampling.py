from collections import Counter

import pytest

import fedmeld as fm

NAMES = [f"site{k}" for k in range(20)]


def draws(strategy, rounds, seed=0, names=NAMES):
    server = fm.Server([0.0], strategy, seed=seed)
    for _ in range(rounds):
        yield (invited := server.select(names))
        server.step([fm.Update([0.0], client=name, metrics={"loss": int(name[4:])}) for name in invited])


@pytest.mark.parametrize(
    "strategy", ["uniform(5)", "poisson(0.6)", "highest_loss(5)", "highest_quality(5, {'site1': 2})"]
)
def test_selection_depends_on_seed_round_and_names_alone(strategy):
    first = list(draws(strategy, 5))
    assert first == list(draws(strategy, 5, names=NAMES[::-1])) != list(draws(strategy, 5, seed=1))
    assert first[0] != first[1]


@pytest.mark.parametrize("strategy", ["uniform(10)", "uniform(0.5)", "poisson(0.5)"])
def test_every_client_is_equally_likely(strategy):
    counts = Counter(name for invited in draws(strategy, 300) for name in invited)
    assert all(115 < counts[name] < 185 for name in NAMES)


def test_the_best_come_first_and_nobody_starves():
    counts = Counter(name for [name] in draws(fm.HighestQuality(size=1, scores={"site3": 5}), 600))
    assert 440 < counts["site3"] < 520
    assert set(counts) == set(NAMES)


def test_highest_loss_hears_everyone_and_then_takes_the_worst():
    *first_turns, last = draws("highest_loss(5, explore=0)", 5)
    assert {name for invited in first_turns for name in invited} == set(NAMES)
    assert last == NAMES[15:]


def test_highest_loss_says_when_its_metric_is_never_reported():
    with pytest.raises(fm.RoundError, match="'train_loss', and none did"):
        list(draws("highest_loss(5, metric='train_loss')", 1))
