"""The main job on real input: twenty copies of a trained ResNet-18, three of them hostile."""

import json

import pytest
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from torch import nn

SPREAD = 1e-3


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*shortcut if stride > 1 else [])

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18(weights):
    net = nn.Sequential()
    net.conv1, net.bn1, net.relu, net.pool = (
        nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
    )
    for stage, (inputs, outputs) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        net.add_module(
            f"layer{stage}", nn.Sequential(Block(inputs, outputs, outputs // inputs), Block(outputs, outputs, 1))
        )
    net.average, net.flatten, net.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    net.load_state_dict(weights, strict=True)
    return net.eval()


@pytest.fixture(scope="module")
def original():
    return safetensors.torch.load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


@pytest.fixture(scope="module")
def sites(original, tmp_path_factory):
    folder, noise = tmp_path_factory.mktemp("sites"), torch.Generator().manual_seed(0)
    hostile = {0: -10.0, 7: 1e6, 13: float("nan")}
    for k in range(20):
        copy = {
            name: t * (hostile.get(k, 1) + SPREAD * (2 * torch.rand(t.shape, generator=noise) - 1))
            if t.is_floating_point()
            else t
            for name, t in original.items()
        }
        safetensors.torch.save_file(copy, folder / f"site{k:02}.safetensors", {"format": "pt"})
    yield sorted(folder.iterdir())
    for path in folder.iterdir():
        path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["mean", "median", "trimmed_mean", "krum", "multi_krum", "nnm, meamed"])
def test_the_command_merges_resnets(rule, original, sites, fedmeld):
    code, out, _ = fedmeld("aggregate", *sites, "-o", "merged.safetensors", "--strategy", rule, "--json")
    summary, merged = json.loads(out), safetensors.torch.load_file("merged.safetensors")
    assert (code, list(summary["left_out"])) == (0, [str(sites[13])])
    network = resnet18(merged)
    within = all(((merged[name] - t).abs() <= 1.001 * SPREAD * t.abs() + 1e-38).all() for name, t in original.items())
    assert within == (rule != "mean")
    if within:
        images = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
        assert torch.cosine_similarity(network(images), resnet18(original)(images)).min() > 0.999
        assert summary["influence"][str(sites[0])] + summary["influence"][str(sites[7])] < 0.02
