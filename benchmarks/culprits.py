"""The figures of docs/suspects.md and docs/backdoors.md: `python -m benchmarks.culprits suspects`, or `backdoors`.

The defaults were chosen on seeds below 1000.
"""

import sys
import warnings
from itertools import count, product
from statistics import fmean

import numpy as np

import fedmeld as fm
from benchmarks.harness import Table

SMALL = {"model": "mlp(hidden=[32])", "local_steps": 3, "batch_size": 32, "lr": 0.3}
RULES = "mean", "median", "multi_krum"
BACKDOORS = "backdoor", "dba", "neurotoxin"


class QuietNoise(fm.Attack):
    """Random deltas of the median honest length."""

    def forge(self, view):
        noise = view.rng.standard_normal(view.own.shape)
        return noise / np.linalg.norm(noise, axis=1, keepdims=True) * np.median(np.linalg.norm(view.honest, axis=1))


class Framing(fm.Attack):
    """Cancel all the honest deltas but one, and make the sum point against that one."""

    def forge(self, view):
        norms = np.linalg.norm(view.honest, axis=1)
        return -view.honest[1:].sum(axis=0) / len(view.own) - 0.7 * np.median(norms) / norms[0] * view.honest[0]


def simulate(data, alpha, **settings):
    return fm.simulate(data, clients=20, partition=f"dirichlet({alpha})", eval_every=1000, progress=False, **settings)


def suspects():
    seeds = count(1000)
    table = Table("No attacker: 50 rounds", "Dirichlet", "runs that name anyone")
    for alpha in 0.1, 0.3, 0.5:
        runs = [
            simulate("digits", alpha, strategy=rule, rounds=50, seed=next(seeds), **training)
            for rule, training, _ in product(RULES, ({}, SMALL), range(3))
        ]
        named = sum(bool(run.suspects) for run in runs)
        table.row(alpha, f"{named} of {len(runs)}", target="1 in 20", passed=20 * named <= len(runs))
    table = Table("4 attackers for 10 rounds", "attack", "from", "named", "in time", "banned", "honest named", "banned")
    blatant = "sign_flip", "ipm", "scale(-1)", "scale", "scale(10)", "gaussian", "quiet_noise", "framing"
    for attack, first in [*product(blatant, (1, 11)), *product(("alie", "fang", "label_flip", "backdoor"), [11])]:
        totals, settings = np.zeros(5, int), {"attack": attack, "attack_from": first, "rounds": first + 9} | SMALL
        for alpha, rule in product((0.1, 0.3, 0.5), RULES[:2]):
            run = simulate("digits", alpha, strategy=f"ban, {rule}", seed=next(seeds), **settings)
            for name, suspect in run.suspects.items():
                bad, banned, in_time = name in run.attackers, bool(suspect.banned), abs(suspect.since - first) <= 3
                totals += [bad, bad and in_time, bad and banned, not bad, not bad and banned]
        table.row(attack, first, f"{totals[0]} of 24", *totals[1:])


def backdoors(*strategies):
    for data, lr in ("digits", 0.3), ("fashion-mnist", 0.1):
        table, plain = Table(f"{data}: accuracy / success", "strategy", "no attack", *BACKDOORS), None
        for strategy in strategies or ("mean", "no_backdoor", "flame", "rlr", "foolsgold"):
            settings = SMALL | {"lr": lr, "strategy": strategy, "rounds": 100}
            finals = [
                [simulate(data, 0.5, attack=attack, seed=seed, **settings).final for seed in range(1000, 1003)]
                for attack in (None, *BACKDOORS)
            ]
            accuracies = [100 * fmean(final["accuracy"] for final in runs) for runs in finals]
            successes = [[100 * final["attack_success"] for final in runs] for runs in finals[1:]]
            cells = [
                f"{a:.1f} / {fmean(s):.1f} (to {max(s):.0f})" for a, s in zip(accuracies[1:], successes, strict=True)
            ]
            plain = accuracies[0] if strategy == "mean" else plain
            met = bool(plain) and max(map(fmean, successes)) < 10 and min(accuracies) >= plain - 2
            target = {"target": "< 10%, for 2 points", "passed": met} if strategy == "no_backdoor" and plain else {}
            table.row(strategy, f"{accuracies[0]:.1f}", *cells, **target)


if __name__ == "__main__":
    warnings.simplefilter("ignore", fm.FedmeldWarning)
    {"suspects": suspects, "backdoors": backdoors}[sys.argv[1]](*sys.argv[2:])
