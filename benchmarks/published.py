"""Two published set-ups, run again: `python -m benchmarks.published synthetic`, or `niid [STRATEGY ...]`.

`niid` takes about half an hour of one core for each strategy, so it is not part of `make bench`.
"""

import sys

import fedmeld as fm

NIID_BENCH = {"fedavg": 88.09, "fedprox": 88.15, "scaffold": 88.44, "fednova": 88.22}
"""Flower's niid_bench baseline on Fashion-MNIST at Dirichlet 0.5: the best round's accuracy in percent."""


def synthetic():
    """FedML's benchmark gives above 60% for each."""
    for skew in (0, 0.5, 1):
        run = fm.simulate(
            f"synthetic({skew}, {skew})", clients=30, sample=10, model="linear", rounds=200, batch_size=10, lr=0.01
        )
        last = [record["accuracy"] for record in run.history[-20:]]
        print(f"synthetic({skew}, {skew}): last round {run.accuracy:.1%}, mean of the last 20 {sum(last) / 20:.1%}")


def niid(*strategies):
    for strategy in strategies or NIID_BENCH:
        run = fm.simulate(
            "fashion-mnist", clients=10, partition="dirichlet(0.5, balanced=True)", model="cnn", strategy=strategy,
            rounds=50, epochs=10, batch_size=64, lr=0.01, momentum=0.9, weight_decay=1e-5,
            checkpoints=f"runs/niid-{strategy}", resume=True,
        )  # fmt: skip
        best = max(record["accuracy"] for record in run.history)
        print(f"{strategy}: best round {best:.2%}, last {run.accuracy:.2%}; published {NIID_BENCH[strategy]}%")


if __name__ == "__main__":
    {"synthetic": synthetic, "niid": niid}[sys.argv[1]](*sys.argv[2:])
