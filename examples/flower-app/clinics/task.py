"""The model, and a site's data."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def network(config):
    features = config["features"]
    # The first BatchNorm scales the raw columns, so the sites need not agree on a scale beforehand.
    return nn.Sequential(
        nn.BatchNorm1d(features, momentum=0.5),
        nn.Linear(features, 32),
        nn.BatchNorm1d(32),
        nn.ReLU(),
        nn.Linear(32, config["classes"]),
    )


def folder(context):
    return Path(context.run_config["folder"]).expanduser()


def data_folder(context):
    """`data` in a SuperNode's config, syft-flwr's DATA_DIR, or in a simulation the folder of the node's number."""
    given = context.node_config.get("data") or os.environ.get("DATA_DIR")
    return Path(given) if given else folder(context) / "data" / f"site-{context.node_config['partition-id']}"


def rows(context, part):
    """The features and labels in train.csv or test.csv: a header, then numbers, with the class last."""
    table = np.loadtxt(data_folder(context) / f"{part}.csv", np.float32, delimiter=",", skiprows=1, ndmin=2)
    return torch.from_numpy(table[:, :-1]), torch.from_numpy(table[:, -1]).long()


def batches(context):
    return DataLoader(TensorDataset(*rows(context, "train")), batch_size=32, shuffle=True)
