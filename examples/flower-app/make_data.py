"""`python make_data.py [FOLDER]`: deal scikit-learn's Wisconsin breast cancer data to three unequal sites."""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "~/clinics").expanduser()
data, rng = load_breast_cancer(), np.random.default_rng(0)
table, header = np.column_stack([data.data, data.target]), ",".join([*data.feature_names, "benign"])
shares = [[0.55, 0.3, 0.15], [0.2, 0.3, 0.5]]  # of the malignant rows, and of the benign
sites = np.array([rng.choice(3, p=shares[label]) for label in data.target])

for site in range(3):
    rows, place = rng.permutation(table[sites == site]), folder / "data" / f"site-{site}"
    place.mkdir(parents=True, exist_ok=True)
    for part, chosen in zip(("test", "train"), np.split(rows, [len(rows) // 4]), strict=True):
        np.savetxt(place / f"{part}.csv", chosen, "%g", ",", header=header, comments="")
    print(f"{place}: {len(rows)} rows, {rows[:, -1].mean():.0%} benign")
