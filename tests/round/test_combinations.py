"""A tensor keeps its role, and a round its result, however the models, the base and the claims arrive."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import save_model
from torch import nn

import fedmeld as fm

CLIPPED = "clip(norm=0.3), mean"


def network(tied=False, frozen=False):
    net = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    net[1].requires_grad_(not frozen)
    if tied:
        net[2].weight = net[0].weight
    return net


def trained(net):
    net = copy.deepcopy(net)
    for parameter in net.parameters():
        parameter.data += parameter.requires_grad * torch.randn_like(parameter)
    return net


def in_files(nets, folder):
    paths = [str(folder / f"{k}.safetensors") for k in range(len(nets))]
    for net, path in zip(nets, paths, strict=True):
        save_model(net, path)
    return paths


ARRIVALS = {
    "generator of modules": lambda nets, _: iter(nets),
    "generator of dicts": lambda nets, _: (net.state_dict() for net in nets),
    "untied copies": lambda nets, _: [{k: t.clone() for k, t in net.state_dict().items()} for net in nets],
    "one name of two": in_files,
}


@pytest.mark.parametrize("arrival", ARRIVALS)
def test_a_tied_tensor_counts_once_in_a_norm(arrival, tmp_path):
    base = network(tied=True)
    sites = [trained(base) for _ in range(3)]
    start, *rows = (nn.utils.parameters_to_vector(net.parameters()).detach() for net in (base, *sites))
    expected = start + sum(0.3 * (row - start) / (row - start).norm() for row in rows) / 3
    merged = fm.aggregate(ARRIVALS[arrival](sites, tmp_path), CLIPPED, base=base)
    assert_allclose(np.asarray(merged["0.weight"]).ravel(), expected[:16], atol=1e-6)


def test_a_generator_without_a_base_keeps_its_ties():
    merged = fm.aggregate(network(tied=True) for _ in range(2))
    assert merged["0.weight"].data_ptr() == merged["2.weight"].data_ptr()


def test_a_server_begun_from_one_name_of_a_tied_tensor_takes_both(tmp_path):
    base = network(tied=True)
    assert fm.Server(*in_files([base], tmp_path)).step([trained(base)]).accepted == ["0"]


@pytest.mark.parametrize("declared", [False, True])
def test_a_prefix_does_not_hide_what_is_frozen(declared):
    base = network(frozen=True)
    sites = [trained(base).state_dict(prefix="module.") for _ in range(3)]
    known = {"base": base.state_dict(), "frozen": ["1"]} if declared else {"base": base}
    assert_array_equal(fm.aggregate(sites, "private_mean(1, 1)", **known)["module.1.weight"], base[1].weight)


@pytest.mark.parametrize("order", [1, -1])
def test_a_layer_that_one_module_trained_is_merged(order):
    base = network(frozen=True)
    sites = [trained(base), trained(base), trained(base.requires_grad_())]
    expected = sum(site[1].weight.detach() for site in sites) / 3
    assert_allclose(fm.aggregate(sites[::order])["1.weight"], expected, atol=1e-6)


@pytest.mark.parametrize("form", ["delta", "model"])
def test_a_change_to_a_frozen_tensor_is_noticed_in_any_form(form, caplog):
    server = fm.Server({"w": np.zeros(2), "mask": np.full(2, -np.inf), "b": np.zeros(2)}, frozen=["b"])
    sent = {"module.w": np.ones(2), "module.mask": np.full(2, np.nan), "module.b": np.ones(2)}
    server.step([fm.Update(**{form: sent})])
    assert "changed 'b'" in caplog.text


def test_short_noise_does_not_stop_a_merge_that_defends(rng):
    base = rng.normal(size=400)
    models = [*(base + rng.normal(0, 0.01, (6, 400))), rng.normal(0, 0.1, 400)]
    with pytest.warns(fm.FedmeldWarning, match="'6'.*delta"):
        assert_allclose(fm.aggregate(models, "clip(norm=1), median", base=base), base, atol=0.05)


@pytest.mark.parametrize("padding", [0, -1])
def test_a_delta_sent_as_a_model_is_caught_beside_a_padding_row(padding, rng):
    embedding = rng.normal(size=(10, 300))
    embedding[padding] = 0
    report = fm.Server(embedding).step([embedding + 0.01, rng.normal(0, 0.01, embedding.shape)])
    assert list(report.rejected) == ["1"]


@pytest.mark.parametrize("claim", [{"unchanged": 5}, {"unchanged": [["w"]]}, {"extras": [1]}])
def test_a_claim_of_the_wrong_type_rejects_only_its_update(claim):
    updates = [fm.Update({"b": np.ones(2), "w": np.ones(2)}, steps=1, **own) for own in ({}, claim)]
    assert list(fm.Server({"w": np.zeros(2), "b": np.zeros(2)}, "fednova").step(updates).rejected) == ["1"]


@pytest.mark.parametrize("arrive", [list, iter])
@pytest.mark.parametrize("form", [copy.copy, bytes])
def test_aggregate_says_where_updates_go(form, arrive):
    with pytest.raises(fm.FedmeldError, match=r"Server\.step"):
        fm.aggregate(arrive([form(fm.Update(np.ones(2)))]))


def test_extra_state_comes_back_from_a_checkpoint_as_it_was(tmp_path):
    extra = {"shape": (1, (2, 3)), "labels": {0: "cat"}, "none": []}
    fm.Server({"w": np.zeros(2), "_extra_state": extra}, checkpoints=tmp_path).close()
    assert fm.Server.load(tmp_path).model["_extra_state"] == extra


def test_extra_state_keeps_its_keys_in_a_torch_file(tmp_path):
    extra = {(0, 1): "edge", 0.5: None}
    fm.aggregate([{"w": torch.ones(2), "_extra_state": extra} for _ in range(2)], output=tmp_path / "merged.pt")
    assert torch.load(tmp_path / "merged.pt")["_extra_state"] == extra
