"""LoRA through Flower's own loops."""

import numpy as np
import pytest

pytest.importorskip("flwr")

from federation import Classic, Messages, SiteNode, nodes

import fedmeld as fm

A, B = "q.lora_A.weight", "q.lora_B.weight"


@pytest.mark.parametrize(("strategy", "rule"), [("mean", np.mean), ("median", np.median)])
def test_named_factors_merge_as_products(strategy, rule, rng):
    sent = []

    def train(site):
        model = {name: tensor + rng.normal(size=tensor.shape) / 4 for name, tensor in site.model.items()}
        sent.append(model[B] @ model[A])
        return fm.Update(model)

    sites = [SiteNode(k, f"site{k}", train) for k in range(1, 4)]
    initial = {A: rng.normal(size=(2, 9)), B: np.zeros((8, 2))}
    a, b = Messages.run(lambda: Messages.ours.MeldStrategy(strategy), initial, sites, 2).model
    u, values, vt = np.linalg.svd(rule(sent[3:], axis=0))
    np.testing.assert_allclose(b @ a, u[:, :2] * values[:2] @ vt[:2], atol=1e-9)


def test_factors_without_names_are_refused(rng):
    with pytest.raises(fm.ModelError, match="ArrayRecord"):
        Classic.run(Classic.ours.MeldStrategy, [rng.normal(size=(2, 9)), np.zeros((8, 2))], nodes(), 1)
