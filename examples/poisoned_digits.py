"""Ten sites learn scikit-learn's digits together while two of them send poison."""

import numpy as np
from sklearn.datasets import load_digits

import fedmeld as fm

SITES, POISONED, ROUNDS = 10, 2, 20

digits = load_digits()
order = np.random.default_rng(0).permutation(len(digits.data))
images, labels = digits.data[order] / 16, digits.target[order]
test, *sites = [np.arange(400), *np.array_split(np.arange(400, len(images)), SITES)]


def train(model, rows):
    """Twenty gradient steps of softmax regression."""
    weight, bias = model["weight"].copy(), model["bias"].copy()
    for _ in range(20):
        odds = np.exp((logits := images[rows] @ weight + bias) - logits.max(axis=1, keepdims=True))
        error = odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[labels[rows]]
        weight -= 0.5 * images[rows].T @ error / len(rows)
        bias -= 0.5 * error.mean(axis=0)
    return {"weight": weight, "bias": bias}


def accuracy(strategy, poisoned):
    model = {"weight": np.zeros((64, 10)), "bias": np.zeros(10)}
    for _ in range(ROUNDS):
        updates = [train(model, rows) for rows in sites]
        for site in range(poisoned):  # ten times as far, the wrong way
            updates[site] = {name: model[name] - 10 * (updates[site][name] - model[name]) for name in model}
        model = fm.aggregate(updates, strategy)
    return np.mean((images[test] @ model["weight"] + model["bias"]).argmax(axis=1) == labels[test])


print(f"{'strategy':<20}{'all honest':>12}{f'{POISONED} poisoned':>12}")
for strategy in ["mean", "median", "trimmed_mean(f=2)", "krum(f=2)", "multi_krum(f=2)"]:
    print(f"{strategy:<20}{accuracy(strategy, 0):>12.1%}{accuracy(strategy, POISONED):>12.1%}")
