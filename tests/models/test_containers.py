from collections import OrderedDict

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import fedmeld as fm


def network(seed):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 2))
    net(torch.randn(8, 2, 3, 3) * (1 + seed))
    return net


def test_nested_containers_come_back_alike():
    def model(value):
        return OrderedDict(
            z={3: np.full(2, value, "f4"), "deep": (np.float64(value), [torch.full((1,), value)])}, a=[value]
        )

    merged = fm.aggregate([model(1.0), model(3.0)])
    assert (type(merged), list(merged), list(merged["z"])) == (OrderedDict, ["z", "a"], [3, "deep"])
    scalar, [tensor] = merged["z"]["deep"]
    assert (type(merged["z"]["deep"]), scalar.shape, scalar, tensor) == (tuple, (), 2, torch.tensor([2.0]))
    assert (merged["z"][3].dtype, merged["a"].tolist()) == (np.float32, [2])


def test_ragged_lists_are_several_tensors():
    assert [array.tolist() for array in fm.aggregate([[[1.0], [1.0, 2.0]], [[3.0], [3.0, 4.0]]])] == [[2], [2, 3]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_modules_merge_into_a_state_dict_that_loads(dtype):
    nets = [network(seed).to(dtype, memory_format=torch.channels_last) for seed in range(3)]
    merged = fm.aggregate(nets, "median")
    network(9).load_state_dict(merged, strict=True)
    for name, tensor in merged.items():
        expected = torch.stack([net.state_dict()[name] for net in nets]).median(dim=0).values
        assert tensor.dtype == expected.dtype
        assert torch.equal(tensor, expected)


def test_one_matrix_and_parameters_that_need_gradients():
    assert torch.equal(fm.aggregate(torch.tensor([[1.0, 2], [3, 6]])), torch.tensor([2.0, 4]))
    merged = fm.aggregate([list(network(seed).parameters()) for seed in range(2)])
    assert torch.allclose(merged[0], (network(0)[0].weight + network(1)[0].weight) / 2)


def test_state_dicts_of_one_network_are_refused():
    net = network(0)
    with pytest.raises(fm.ModelError, match="deepcopy"):
        fm.aggregate([net.state_dict() for _ in range(3)])
    with pytest.raises(fm.ModelError, match="deepcopy"):
        fm.aggregate({site: {"none": torch.empty(0)} | net.state_dict() for site in "abc"}.values())
    with pytest.raises(fm.ModelError, match="deepcopy"):
        fm.Server(net).step([fm.Update(net.state_dict()) for _ in range(3)])


def test_a_shared_frozen_layer_or_one_container_twice_is_fine():
    frozen = np.ones(3)
    models = [{"frozen": frozen, "head": np.full(1, value)} for value in (0.0, 3.0)]
    assert_allclose(fm.aggregate([*models, models[1]])["head"], [2])


@pytest.mark.parametrize(
    "container",
    [
        lambda net: net,
        lambda net: net.state_dict(),
        lambda net: list(net.state_dict().values()),
        lambda net: dict(sorted((f"layer_{k + 7}", t) for k, t in enumerate(net.state_dict().values()))),
    ],
)
def test_batchnorm_statistics_stay_out_of_the_strategy(container):
    nets = [network(seed) for seed in range(5)]
    variances = torch.stack([net[1].running_var for net in nets])

    def variance(strategy):
        merged = fm.aggregate(
            [container(net) for net in nets], strategy, base=container(network(9)), weights=[4, 1, 1, 1, 1]
        )
        return merged[5] if isinstance(merged, list) else merged.get("1.running_var", merged.get("layer_12"))

    assert_array_equal(variance("krum"), variances.median(dim=0).values)
    assert_allclose(variance("sgd(lr=3)"), np.average(variances, axis=0, weights=[4, 1, 1, 1, 1]), rtol=1e-6)


def test_buffers_from_a_module_and_from_patterns():
    def module(value):
        net = nn.Module()
        net.w = nn.Parameter(torch.full((1,), value))
        net.register_buffer("ema", torch.full((1,), value))
        return net

    assert fm.aggregate([module(1.0)], "sgd(lr=3)", base=module(0.0)) == {"w": 3, "ema": 1}
    plain = fm.aggregate([{"w": [1.0], "ema": [1.0]}], "sgd(lr=3)", base={"w": [0.0], "ema": [0.0]}, buffers="e*")
    assert plain == {"w": 3, "ema": 1}


class OffHost(torch.Tensor):
    """Claims not to be on the CPU, and counts the most values fetched from it at once."""

    is_cpu = False
    most = 0

    def cpu(self):
        OffHost.most = max(OffHost.most, self.numel())
        return self.as_subclass(torch.Tensor).clone()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_device_tensors_are_read_a_piece_at_a_time(dtype):
    plain = [{"w": torch.randn(900, 1000).to(dtype).T, "n": torch.tensor([k, 2])} for k in range(5)]
    merged = fm.aggregate([{name: t.as_subclass(OffHost) for name, t in model.items()} for model in plain], "median")
    assert torch.equal(merged["w"], fm.aggregate(plain, "median")["w"])
    assert merged["n"].tolist() == [2, 2]
    assert 0 < OffHost.most < 200_000


@pytest.mark.parametrize(
    "tensor", [torch.eye(2).to_sparse(), torch.ones(2, device="meta"), torch.ones(2).to(torch.float8_e4m3fn)]
)
def test_tensors_that_cannot_merge_are_named(tensor):
    with pytest.raises(fm.ModelError, match="tensor 'w'"):
        fm.aggregate([{"w": tensor}])


def test_a_container_that_holds_itself_is_refused():
    loop = {}
    loop["again"] = loop
    with pytest.raises(fm.ModelError, match="nested more than"):
        fm.aggregate([loop])
