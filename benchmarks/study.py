"""The study behind the presets, which docs/study.md reports: `python -m benchmarks.study TABLE... [--seeds N]`.

Finished runs are kept in a file, so that the study can be stopped, and widened with more seeds.
"""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np

import fedmeld as fm

FIRST_SEED = {"robust": 30, "few_sites": 40}
"""Each preset was tuned on lower seeds."""

MANY = {"clients": 20, "rounds": 100, "local_steps": 3, "lr": 0.3}
FEW = {"rounds": 80, "local_steps": 15, "lr": 0.1, "partition": "dirichlet(0.5)"}

# That cap makes clients weigh equally, as in every robust rule. `non_finite` is rejected, leaving the honest alone.
MEAN = {"cap_weights(0.05), mean": [None, "non_finite"]}
ROBUST = {
    "robust": [None, "label_flip", "scale(-1)", "sign_flip", "searched_ipm", "searched_alie", "undo", "disguised",
               "disguised('noise')"],
}  # fmt: skip
PEERS = {
    strategy: [None, "label_flip", "searched_ipm", "disguised"]
    for strategy in ("arc, caf(f=4)", "arc, nnm, trimmed_mean(f=4)", "trimmed_mean(f=4)", "multi_krum(f=4)")
}
FASHION_PEERS = "arc, caf(f=4)", "multi_krum(f=4)"


class ServerAlone(fm.Rule):
    """What the server gets from its own rows, with no client."""

    needs_callable = "trusted_update"

    def combine(self, cohort, context):
        return cohort.delta(context.trusted)


SITES = {
    "server_alone": [None],
    "few_sites": [None, "label_flip", "sign_flip", "searched_ipm", "disguised('own', 'units')"],
    "fltrust": [None, "sign_flip"],
}
SKEWS = [MANY | {"partition": f"dirichlet({alpha})"} for alpha in (0.1, 0.5)]
TABLES = {
    "digits": ("digits", SKEWS, MEAN | ROBUST),
    "fashion": ("fashion-mnist", SKEWS, MEAN | ROBUST),
    "digits-peers": ("digits", SKEWS, PEERS),
    "fashion-peers": ("fashion-mnist", SKEWS, dict.fromkeys(FASHION_PEERS, (None, "searched_ipm"))),
    "few-sites": ("fashion-mnist", [FEW | {"clients": clients} for clients in (2, 3, 5)], SITES),
}


def accuracy(store, **settings):
    key, done = json.dumps(settings, sort_keys=True), json.loads(store.read_text()) if store.exists() else {}
    if key not in done:
        run = fm.simulate(model="mlp(hidden=[32])", batch_size=32, eval_every=settings["rounds"], **settings)
        done[key] = 100 * run.accuracy
        store.write_text(json.dumps(done, indent=0))
    return done[key]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--store", type=Path, default=Path("study.json"))
    given = parser.parse_args()
    warnings.simplefilter("ignore", fm.FedmeldWarning)  # runs under attack may diverge
    for data, scenarios, strategies in map(TABLES.get, given.tables):
        first = FIRST_SEED["few_sites" if strategies is SITES else "robust"]
        for scenario in scenarios:
            print(f"\n{data}, {scenario['clients']} clients, {scenario['partition']}")
            for strategy, attacks in strategies.items():
                for attack in attacks:
                    found = [
                        accuracy(given.store, data=data, strategy=strategy, attack=attack, seed=seed, **scenario)
                        for seed in range(first, first + given.seeds)
                    ]
                    print(f"{strategy:30}{attack or 'none':28}{np.mean(found):5.1f}  {np.round(found, 1)}", flush=True)


if __name__ == "__main__":
    main()
