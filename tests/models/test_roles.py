"""What each tensor of a torch model or a bare list is taken for, and which layers `personal` keeps."""

import json
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from torch import nn
from torch.nn.utils import parametrizations, prune

import fedmeld as fm
from fedmeld.models.containers import flatten
from fedmeld.strategy import Strategy

FORMS = pytest.mark.parametrize("form", [lambda net: net, nn.Module.state_dict], ids=["module", "state dict"])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def named(model, role, strategy="momentum", **declared):
    layout = fm.Server(model, strategy, **declared).layout
    return {name for index, name in enumerate(layout.names) if layout.role(index) == role}


def local(model, layers):
    return Strategy(f"personal({layers!r})").local_tensors(flatten(model))


def under(net, *layers):
    return {name for name in net.state_dict() if name.partition(".")[0] in layers}


def holding(parameter=None, **buffers):
    module = nn.Module()
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    if parameter:
        module.register_parameter(parameter, nn.Parameter(torch.ones(8)))
    return module


def observed(layer):
    from torch.ao import quantization

    net = nn.Sequential(layer)
    with warnings.catch_warnings(action="ignore"):
        net.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(net)[0]


WRAPPERS = {
    "spectral norm": parametrizations.spectral_norm,
    "older spectral norm": nn.utils.spectral_norm,
    "weight norm": parametrizations.weight_norm,
    "orthogonal": parametrizations.orthogonal,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "observed": observed,
}


@FORMS
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_layer_is_one_layer_and_its_buffers_are_statistics(form, wrapper):
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), WRAPPERS[wrapper](nn.Linear(8, 3)))
    net(torch.randn(5, 4))
    assert named(form(net), "statistic") == {name for name, b in net.named_buffers() if b.is_floating_point()}
    assert (local(form(net), 1), local(form(net), "norm")) == (under(net, "2"), under(net, "1"))
    net.load_state_dict(fm.aggregate([form(net)], "sgd(lr=3)", base=form(net)))


@FORMS
def test_a_mask_is_frozen_and_a_weight_that_resembles_one_is_not(form):
    square, net = torch.ones(4, 4), nn.ModuleDict({"fc": nn.Linear(4, 4)})
    net.fc.weight.data = square.tril()
    net["attn"] = holding(bias=square.tril()[None, None], masked_bias=torch.tensor(-1e4), inv_freq=torch.rand(4))
    net["other"] = holding(causal_mask=(square * torch.finfo().min).triu(1), any=(square * -torch.inf).triu(1))
    assert named(form(net), "frozen", "private_mean(clip=1, noise_multiplier=1)") == under(net, "attn", "other")


def test_a_statistic_kept_as_a_parameter_without_gradient_is_not_frozen():
    net = nn.Linear(2, 2)
    net.running_var = nn.Parameter(torch.ones(2), requires_grad=False)
    assert named(net, "statistic") == {"running_var"}


def test_parameters_that_are_called_mean_and_var_are_trained():
    assert not named(nn.ParameterDict({"mean": torch.zeros(2), "var": torch.ones(2)}), "statistic")


def test_the_arrays_of_extra_state_are_statistics_and_the_rest_is_carried(tmp_path):
    def model(value):
        extra = {"amax": torch.full((2,), value), "window": 16, "recipe": ["e4m3"]}
        return {"w": torch.full((2,), value), "a._extra_state": torch.tensor([value]), "b._extra_state": extra}

    with fm.Server(model(1.0), "sgd(lr=3)", checkpoints=tmp_path) as server:
        server.step([model(2.0)])
    merged = fm.Server.load(tmp_path, checkpoints=None).model
    assert (merged["w"][0], merged["a._extra_state"], merged["b._extra_state"].pop("amax")[0]) == (4, 2, 2)
    assert merged["b._extra_state"] == {"window": 16, "recipe": ["e4m3"]}


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2, nn.LayerNorm(8)),
        lambda: nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8), nn.Linear(8, 8, bias=False), *map(nn.RMSNorm, [8] * 4)),
        lambda: nn.Sequential(nn.Linear(8, 8), nn.PReLU(8), nn.Linear(8, 8), nn.LayerNorm(8), nn.PReLU(8)),
        lambda: nn.Sequential(nn.LSTM(8, 8), nn.RNN(8, 8), nn.LayerNorm(8)),
        lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), holding(step=torch.tensor(0))),
    ],
)
def test_lists_without_batch_norm_have_no_statistics(build):
    assert not named(list(build().state_dict().values()), "statistic")


@pytest.mark.parametrize("matrix", [[], [np.ones((3, 8))]])
def test_toy_lists_are_all_trained(matrix, rng):
    for vectors in ([np.zeros(8)] * 4, [np.full(8, 2.0)] * 4, list(rng.normal(size=(5, 8))), list(rng.random((2, 8)))):
        assert not named([*matrix, *map(np.copy, vectors)], "statistic")


@pytest.mark.parametrize("nest", [list, lambda weights: {"weights": weights}, lambda w: [w[:2], w[2:]]])
def test_a_variance_in_a_list_is_never_negative(nest):
    def model(variance):
        return nest([np.ones((2, 3)), *(np.full(3, value) for value in (0.0, 1.0, 0.0, 0.0, variance))])

    server = fm.Server(model(1.0), "momentum")
    for sent, expected in ((0.05, 0.05), (0.05, 0.05), (-1.0, 0)):
        server.step([model(sent)])
        assert flatten(server.model).tensors[5] == pytest.approx(expected)


@pytest.mark.parametrize("strategy", ["adam", "private_mean(clip=1, noise_multiplier=1)"])
def test_what_may_be_a_variance_is_refused_until_declared(strategy):
    model = [np.ones((2, 3)), np.zeros(3), np.ones(3)]
    with pytest.raises(fm.StrategyError, match="trained="):
        fm.Server(model, strategy)
    assert named(model, "trained", strategy, trained=["2"]) == named(model, "trained", "median") == {"0", "1", "2"}


def test_a_single_merge_refuses_it_too():
    base = [np.ones((2, 3)), np.zeros(3), np.ones(3)]
    sent = [np.ones((2, 3)), np.array([-1, 0, 1.0]), np.array([0.1, 0.2, 0.3])]
    with pytest.raises(fm.StrategyError, match="trained="):
        fm.aggregate([sent], "sgd(lr=3)", base=base)


def test_one_client_cannot_hide_a_variance():
    def model(variance):
        return [np.ones((2, 3)), np.ones(3), np.zeros(3), np.zeros(3), np.full(3, variance)]

    merged = fm.aggregate([model(-1.0), model(0.1), model(0.1)], "median, sgd(lr=3)", base=model(1.0))
    assert merged[4] == pytest.approx(0.1)


def cluttered():
    layers = {"body": nn.Linear(4, 8), "ln": nn.LayerNorm(8), "a": nn.PReLU(8), "b": nn.RMSNorm(8)}
    layers |= {"c": nn.BatchNorm1d(8, affine=False), "head": nn.Linear(8, 1), "slope": nn.PReLU()}
    layers |= {"gain": holding("scale"), "encoding": holding(pe=torch.randn(4, 8))}
    layers["normalise"] = holding(mean=torch.zeros(4), std=torch.ones(4))
    return nn.ModuleDict(layers | {"objective": nn.CrossEntropyLoss(torch.ones(3))})


@FORMS
def test_personal_layers_are_real_layers(form):
    net = cluttered()
    assert local(form(net), 1) == under(net, "head")
    assert local(form(net), 2) == under(net, "b", "head")
    assert local(form(net), "norm") == under(net, "ln", "b", "c")


def test_frozen_layers_are_not_personal():
    net = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2))
    net[3:].requires_grad_(False)
    assert (local(net, 1), local(net, "norm")) == (under(net, "2"), under(net, "1"))


@pytest.mark.slow
@FORMS
def test_a_layer_with_its_adapter_is_one_layer(form):
    import peft

    net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["0", "1"], use_dora=True), net)
    assert local(form(net), 1) == under(net, "1")


def test_sorted_names_show_the_last_layer_only_by_their_numbers():
    deep = nn.Sequential(*(nn.Linear(2, 2) for _ in range(11)))
    assert local(dict(sorted(deep.state_dict().items())), 1) == under(deep, "10")
    net = nn.ModuleDict({"stem": nn.Linear(2, 2), "head": nn.Linear(2, 2)})
    with pytest.raises(fm.StrategyError, match="alphabetical"):
        local(dict(sorted(load(save(net.state_dict())).items())), 1)


def test_the_last_layer_of_other_containers():
    def dense():
        return {"kernel": np.eye(2), "bias": np.zeros(2)}

    assert local([list(dense().values()) for _ in range(3)], 1) == {"2.0", "2.1"}
    norm = {"scale": np.ones(2), "bias": np.zeros(2)}
    tree = {"batch_stats": {"bn": {"mean": np.zeros(2), "var": np.ones(2)}}, "params": {"fc": dense(), "bn": norm}}
    assert local(tree, 1) == local(tree, "norm")
    with pytest.raises(fm.StrategyError, match="do not show whether"):
        local({"body": dense(), "head_w": np.eye(2)}, 1)


def test_what_names_cannot_show_is_refused():
    net = nn.Sequential(nn.Linear(2, 8), nn.PReLU(8, init=3.0), holding(table=torch.randn(2, 8)))
    for layers in (1, "norm"):
        with pytest.raises(fm.StrategyError, match="do not show whether"):
            local(net.state_dict(), layers)
    server = fm.Server(net.insert(0, nn.Linear(2, 2)), "personal(1), sgd(lr=1)")
    server.retune("personal(1), sgd(lr=0.5)")
    assert server.layout.roles.local == under(net, "1")


@pytest.fixture
def saved(tmp_path):
    net = nn.Sequential(nn.Embedding(5, 2), nn.BatchNorm1d(2), nn.Linear(2, 5, bias=False))
    net[2].weight = net[0].weight
    torch.save(net.state_dict() | {"mask": torch.tensor([0, -torch.inf])}, tmp_path / "m.pt")
    return "m.pt"


def test_inspect_prints_each_role(fedmeld, saved):
    code, printed, _ = fedmeld("inspect", saved)
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    assert code == 0
    assert {
        "0.weight (5, 2) float32 trained", "1.running_var (2,) float32 statistic", "mask (2,) float32 frozen",
        "1.num_batches_tracked () int64 counter", "2.weight (5, 2) float32 tied to 0.weight",
        "d = 14 values go through the strategy.",
    } <= set(lines)  # fmt: skip


def test_inspect_takes_patterns_and_gives_json(fedmeld, saved):
    flags = "--frozen", "2", "--buffers", "1.bias", "--trained", "*mean"
    found = json.loads(fedmeld("inspect", saved, "--json", *flags)[1])
    roles = " ".join(tensor["role"] for tensor in found["tensors"])
    assert roles == "frozen trained statistic trained statistic counter tied frozen"
    assert (found["d"], found["tensors"][6]["tied_to"]) == (4, "0.weight")


def test_inspect_lists_what_is_carried(fedmeld):
    torch.save({"w": torch.ones(2), "_extra_state": "v2"}, "m.pt")
    assert ["_extra_state", "carried"] in map(str.split, fedmeld("inspect", "m.pt")[1].splitlines())


def test_inspect_tells_a_models_folder_from_a_runs(fedmeld, tmp_path):
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/config.json").write_text("{}")
    assert "no model.safetensors" in fedmeld("inspect", "hub")[2]
    (tmp_path / "hub/model.safetensors").write_bytes(save({"w": torch.ones(3, dtype=torch.bfloat16)}))
    assert "bfloat16" in fedmeld("inspect", "hub")[1]
    with fm.Server(np.ones(2), "median", checkpoints="run") as server:
        server.step([np.ones(2)])
    assert "median" in fedmeld("inspect", "run")[1]
    assert "apply to a model" in fedmeld("inspect", "run", "--frozen", "0")[2]
    assert "cannot be opened" in fedmeld("inspect", "absent.npz")[2]
