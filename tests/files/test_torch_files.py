"""torch files as training scripts and Lightning save them, against what torch itself loads."""

import argparse
import collections
import io
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import fedmeld as fm
from fedmeld.files.formats import pickles
from fedmeld.files.models import read_model

Pair = collections.namedtuple("Pair", "bias weight")
SAVINGS = [
    {},
    {"pickle_protocol": 4},
    {"_use_new_zipfile_serialization": False},
    {"_use_new_zipfile_serialization": False, "pickle_protocol": 5},
]


@pytest.fixture(autouse=True)
def in_scratch(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


class Runs:
    """Loading its pickle would make a file."""

    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def state(value):
    return {"weight": torch.full((2, 3), float(value)), "bias": torch.full((2,), float(value))}


def adam():
    net = nn.Linear(3, 2)
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(3)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize("options", SAVINGS)
def test_every_kind_of_tensor_is_read_and_written_as_torch_does(options):
    values = torch.arange(24.0).reshape(2, 3, 4)
    dtypes = [torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int16, torch.bool]
    model = collections.OrderedDict({str(dtype): values.to(dtype) for dtype in dtypes})
    model |= {"turned": values.permute(2, 0, 1), "cut": values[1, ::2, 1:], "spread": values[0, 0].expand(5, 4)}
    model |= {"empty": torch.ones(0, 2), "one": values[1, 1, 1], 7: nn.Parameter(torch.ones(2))}
    model |= {"wide": values.to(torch.uint16), "nested": [{"a": torch.ones(1)}, (torch.zeros(2),)]}
    model["marked"] = torch.ones(2)
    model["marked"].note = Runs()
    torch.save(model, "a.pt", **options)
    assert_close(read_model("a.pt"), model, rtol=0, atol=0)
    assert_close(torch.load(fm.aggregate(["a.pt"], output="b.pt"), weights_only=True), model, rtol=0, atol=0)
    assert not Path("ran").exists()


@pytest.mark.parametrize("options", SAVINGS)
def test_numpy_arrays_in_a_torch_file(options):
    model = {"w": np.asfortranarray(np.arange(6.0).reshape(2, 3)), "a": np.zeros(2, "f4"), "b": np.zeros(2, "f4")}
    torch.save(model, "a.pt", **options)
    loaded = read_model("a.pt")
    assert_close(loaded, {name: torch.tensor(values) for name, values in model.items()})
    assert loaded["a"].data_ptr() != loaded["b"].data_ptr()


def test_a_file_from_a_big_endian_machine():
    torch.save(model := {"w": torch.arange(6.0).reshape(2, 3).T}, sound := io.BytesIO())
    with zipfile.ZipFile(sound) as source, zipfile.ZipFile("a.pt", "w") as archive:
        for name in source.namelist():
            content = b"big" if name.endswith("byteorder") else source.read(name)
            archive.writestr(name, np.frombuffer(content, "f4").byteswap().tobytes() if "data/" in name else content)
    assert_close(read_model("a.pt"), model)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_data_is_read_as_pickle_reads_it(protocol):
    shared = [1.5, None, True, False, -(2**70), "é" * 300]
    content = {"a": shared, 3: (shared, (), (1,), (1, 2, 3), (1, 2, 3, 4)), "many": {k: [k] for k in range(2500)}}
    assert pickles.load(io.BytesIO(pickle.dumps(content, protocol))) == content


TRAINING = {
    "epoch": 3, "args": argparse.Namespace(lr=0.1), "best": np.float64(0.5), "loss": torch.tensor(0.3),
    "losses": torch.ones(4), "rng": torch.get_rng_state(), "numpy_rng": np.random.RandomState(0).get_state()[3:],
    "hook": Runs(), "classes": {"a", "b"}, "milestones": collections.Counter([3]), "table": {(1, 2): 3},
}  # fmt: skip
CHECKPOINTS = {
    "any key": (lambda v: {"network_weights": state(v), "opt": adam()}, state),
    "everything": (lambda v: {"model": state(v), "optimizers": [adam()], **TRAINING}, state),
    "no optimiser": (lambda v: {"generator": state(v), "epoch": v}, state),
    "settings under a model's key": (lambda v: {"model": {"depth": v}, "weights": state(v)}, state),
    "twice wrapped": (lambda v: {"model": {"state_dict": state(v), "config": {"depth": v}}}, state),
    "flat": (lambda v: state(v) | {"optimizer": adam(), "epoch": v}, state),
    "8-bit optimiser": (
        lambda v: {"net": state(v), "optim": {"m": torch.ones(2).to(torch.float8_e5m2), "v": torch.eye(2).to_sparse()}},
        state,
    ),
    "EMA": (
        lambda v: {"model": state(v), "ema": {"module": state(2 * v), "steps": v}, "optimizer": adam()},
        lambda v: {"model": state(v), "ema": {"module": state(2 * v)}},
    ),
    "EMA as a list": (
        lambda v: {"model": state(v), "shadow": list(state(2 * v).values()), "epoch": v},
        lambda v: {"model": state(v), "shadow": list(state(2 * v).values())},
    ),
    "an optimiser for each network": (
        lambda v: {name: {"weights": state(v), "adam": adam()} for name in "GD"},
        lambda v: {name: {"weights": state(v)} for name in "GD"},
    ),
    "loose weights": (
        lambda v: {"net": state(v), "log_std": torch.full((2,), v + 0.0), "step": torch.tensor(v)},
        lambda v: {"net": state(v), "log_std": torch.full((2,), v + 0.0)},
    ),
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_training_checkpoint_gives_all_its_weights_and_nothing_else(kind, fedmeld):
    saved, expected = CHECKPOINTS[kind]
    torch.save(saved(1), "1.pt")
    torch.save(saved(3), "3.pth.tar", _use_new_zipfile_serialization=False)
    assert_close(fm.aggregate(["1.pt", "3.pth.tar"]), expected(2))
    assert fedmeld("aggregate", "1.pt", "3.pth.tar", "-o", "out.pt")[0] == 0
    assert_close(torch.load("out.pt", weights_only=True), expected(2))
    server = fm.Server("out.pt")
    server.step(["3.pth.tar"])
    assert_close(server.model, expected(3))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"model": state(1), "ema": nn.Linear(1, 1)}, "'ema' is a whole module"),
        ({"model": nn.Linear(1, 1), "epoch": 1}, "'model'.*state_dict"),
        (state(1) | {"hook": Runs(), "epoch": 1}, "'hook'.*unsafe"),
        (state(1) | {"_extra_state": {"hook": Runs()}}, "'hook'.*unsafe"),
        ({"w": torch.ones(2, dtype=torch.complex64)}, "'w'.*real numbers"),
        ({"w": torch.ones(2)._neg_view()}, "'w'.*negated"),
    ],
)
def test_what_could_be_part_of_the_model_is_never_dropped(content, message):
    torch.save(content, "a.pt")
    with pytest.raises(fm.ModelError, match=message):
        fm.aggregate(["a.pt"])


def tied(seed, order=lambda tensor: tensor):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3))
    net[0].weight = net[1].weight = nn.Parameter(order(torch.randn(3, 3)))
    return net


@pytest.mark.parametrize("output", [None, "out.pt", "out.ckpt", "out.safetensors", "out.npz", "out"])
def test_tied_weights_stay_tied(output):
    nets = [tied(0), tied(1, torch.t), tied(2)]
    safetensors.torch.save_model(nets[0], "0.safetensors")
    torch.save(nets[1].state_dict(), "1.pt")
    torch.save({f"module.{name}": t for name, t in nets[2].state_dict().items()}, "2.bin")
    merged = fm.aggregate(["0.safetensors", "1.pt", "2.bin"], output=output)
    is_torch = output is None or output.endswith("pt")
    merged = merged if output is None else torch.load(merged) if is_torch else read_model(merged)
    for name in ("0.weight", "1.weight"):
        assert_close(torch.as_tensor(merged[name]), sum(net[0].weight for net in nets).detach() / 3)
    assert not is_torch or merged["0.weight"].data_ptr() == merged["1.weight"].data_ptr()


def test_a_list_of_many_arrays_keeps_its_order_through_savez():
    lists = [[np.full(2, 10.0 * place + site) for place in range(12)] for site in range(3)]
    np.savez("0.npz", *lists[0])
    for given in (["0.npz", *lists[1:]], [*lists[1:], "0.npz"]):
        with np.load(fm.aggregate(given, output="out.npz")) as merged:
            assert [values[0] for values in merged.values()] == pytest.approx(range(1, 120, 10))
        assert fm.aggregate([lists[1], "out.npz"])[11].tolist() == pytest.approx([111, 111])


@pytest.mark.parametrize("output", ["out.pt", "out.safetensors", "out.npz", "out"])
def test_named_tuples_and_carried_values_can_be_written(output):
    extras = {"_extra_state": {"version": 2, "mode": None}, "note": "text"}
    merged = read_model(fm.aggregate([{"fc": Pair(**state(v))} | extras for v in (1, 3)], output=output))
    if output == "out.pt":
        assert {key: merged[key] for key in extras} == extras == {key: torch.load(output)[key] for key in extras}
        assert_close(merged["fc"], state(2))
    else:
        assert {name: values.mean() for name, values in merged.items()} == {"fc.bias": 2, "fc.weight": 2}


def lightning_file(name, value, **settings):
    progress = {"epoch": value, "global_step": 9, "pytorch-lightning_version": "2.6.0", "optimizer_states": [adam()]}
    torch.save({"state_dict": state(value), "hyper_parameters": settings, **progress}, name)
    return name


def test_lightning_settings_come_from_the_majority_and_are_only_data():
    usual = {"width": 2, "optimizer": {"name": "adam"}, "hook": Runs(), "_instantiator": "os.system"}
    files = [lightning_file("9.ckpt", 9, **usual | {"width": 9, "extra": 1})]
    files += [lightning_file(f"{value}.ckpt", value, **usual) for value in (1, 2)]
    with pytest.warns(fm.FedmeldWarning, match="Python objects in 'hook'"):
        merged = torch.load(fm.aggregate(files, "median", output="out.ckpt"), weights_only=True)
    assert merged["hyper_parameters"] == {"width": 2, "optimizer": {"name": "adam"}}
    assert "optimizer_states" not in merged
    assert_close(merged["state_dict"], state(2))
    fm.aggregate(files, base=lightning_file("base.ckpt", 0, width=5), output="out.ckpt")
    assert torch.load("out.ckpt")["hyper_parameters"] == {"width": 5}
    assert_close(torch.load(fm.aggregate(files, output="bare.pt")), state(4))
    with pytest.warns(fm.FedmeldWarning, match="No majority.*'lr'"):
        fm.aggregate([lightning_file(f"{value}.ckpt", value, lr=value) for value in (1, 2)], output="out.ckpt")
    assert not Path("ran").exists()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "error::fedmeld.FedmeldWarning")
def test_real_lightning_loads_the_merged_checkpoint(fedmeld):
    import lightning

    class Net(lightning.LightningModule):
        def __init__(self, width, args, balance, folder):
            super().__init__()
            self.save_hyperparameters()
            self.fc = nn.Linear(args.inputs, width)

        def training_step(self, batch):
            return self.fc(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    nets = [Net(2, argparse.Namespace(inputs=3), torch.ones(2), Path("scans")) for _ in range(2)]
    for k, net in enumerate(nets):
        trainer = lightning.Trainer(max_steps=k + 1, logger=False, enable_progress_bar=False, accelerator="cpu")
        trainer.fit(net, torch.utils.data.DataLoader(torch.ones(4, 3)))
        trainer.save_checkpoint(f"{k}.ckpt")
    assert fedmeld("aggregate", "0.ckpt", "1.ckpt", "-o", "out.ckpt")[0] == 0
    merged = Net.load_from_checkpoint("out.ckpt", weights_only=False)  # as the inputs need, for their Namespace
    assert_close(merged.fc.weight, (nets[0].fc.weight + nets[1].fc.weight) / 2)
    assert_close(merged.hparams.balance, torch.ones(2))
    assert merged.hparams.folder == Path("scans")
    assert not {"optimizer_states", "loops", "callbacks"} & torch.load("out.ckpt", weights_only=False).keys()
