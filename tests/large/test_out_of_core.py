"""Merges of files give the bits of merges in memory, in memory that does not grow."""

import errno
import os
import stat
import tempfile
from contextlib import nullcontext

import numpy as np
import pytest
import safetensors.numpy
import torch
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import fedmeld as fm
from fedmeld.files import disk
from fedmeld.files.models import read_model
from fedmeld.round import intake

STRATEGIES = [
    "mean", "median", "median(weighted=True)", "trimmed_mean", "meamed", "krum", "multi_krum", "bulyan", "mda",
    "geometric_median", "caf", "smea", "cge", "centered_clipping(steps=2)", "monna(trusted='3')",
    "arc, nnm, trimmed_mean", "bucketing, median", "clip(1), mean, sgd(lr=0.3)", "median, sgd(lr=2)",
    "private_mean(clip=1, insecure_noise_seed=1, freeze_buffers=True)",
]  # fmt: skip


def model(rng):
    return {
        "big": rng.standard_normal((700, 500), np.float32).astype(bfloat16),
        "empty": np.zeros((0, 3), np.float32),
        "n": np.array(rng.integers(9)),
        "odd": rng.standard_normal(37, np.float32).astype(np.float16),
        "bn.running_var": rng.random(5, np.float32),
        "mask": rng.random(9) < 0.5,
        "wide": rng.standard_normal((150, 1001), np.float32),
    }


def assert_same(result, expected):
    assert result.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (result[name].dtype, result[name].shape) == (tensor.dtype, tensor.shape)
        assert result[name].tobytes() == tensor.tobytes(), name


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("sites"), np.random.default_rng(0)
    paths = [folder / f"{k}.safetensors" for k in range(8)]
    for path in paths:
        safetensors.numpy.save_file(model(rng), path)
    return paths, [read_model(path) for path in paths]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_rule_gives_the_same_bits_from_file_to_file(strategy, saved, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDMELD_THREADS", "2")
    (base_path, *paths), (base, *models) = saved
    options = {"weights": range(1, 8), "names": map(str, range(7))}
    written = fm.aggregate(
        paths, strategy, base=base_path, output=tmp_path / "out.safetensors", memory="32MB", **options
    )
    assert_same(read_model(written), fm.aggregate(models, strategy, base=base, weights=range(1, 8)))


def test_the_library_reads_what_is_written_and_the_reverse(rng, tmp_path):
    given = {name: tensor for name, tensor in model(rng).items() if name != "big"}
    assert_same(safetensors.numpy.load_file(fm.aggregate([given], output=tmp_path / "a.safetensors")), given)
    safetensors.numpy.save_file(given, tmp_path / "b.safetensors")
    assert_same(fm.aggregate([tmp_path / "b.safetensors"]), given)


@pytest.mark.slow
def test_formats_layouts_and_memory_mix(rng, tmp_path):
    models = [{"w": rng.standard_normal((3, 1500, 700), np.float32), "v": rng.random(4)} for _ in range(6)]
    np.savez(tmp_path / "0.npz", **{name: np.asfortranarray(t) for name, t in models[0].items()})
    np.savez(tmp_path / "1.npz", **{name: t.astype(t.dtype.newbyteorder()) for name, t in models[1].items()})
    np.savez_compressed(tmp_path / "2.npz", **(models[2] | {"w": models[2]["w"].round()}))
    models[2]["w"] = models[2]["w"].round()
    turned = torch.tensor(models[3]["w"]).permute(2, 0, 1).contiguous().permute(1, 2, 0)
    torch.save({"w": turned, "v": torch.tensor([9, *models[3]["v"]], dtype=torch.float64)[1:]}, tmp_path / "3.pt")
    torch.save({"v": torch.tensor(models[4]["v"]), "w": torch.tensor(models[4]["w"])}, tmp_path / "4.pt")
    given = [*(tmp_path / name for name in ("0.npz", "1.npz", "2.npz", "3.pt", "4.pt")), models[5]]
    assert_same(fm.aggregate(given), fm.aggregate(models))


def test_torch_files_give_torch_tensors_in_their_container(tmp_path):
    for k in range(2):
        torch.save(
            {"a": [torch.full((2,), k + 0.0), torch.zeros(0)], "b": {3: torch.tensor(2.0)}}, tmp_path / f"{k}.pt"
        )
    paths = [tmp_path / "0.pt", tmp_path / "1.pt"]
    expected = {"a": [torch.full((2,), 0.5), torch.zeros(0)], "b": {3: torch.tensor(2.0)}}
    torch.testing.assert_close(fm.aggregate(paths), expected)
    for mapped in (False, True):
        torch.testing.assert_close(torch.load(fm.aggregate(paths, output=tmp_path / "out.pt"), mmap=mapped), expected)


def test_numpy_keys_are_saved_so_that_torch_loads_them(tmp_path):
    assert torch.load(fm.aggregate([{np.str_("w"): np.ones(1)}], output=tmp_path / "out.pt")) == {"w": 1}


def test_a_bad_value_near_the_end_leaves_no_trace_in_the_output(saved, tmp_path):
    paths, models = saved
    bad = models[0] | {"wide": models[0]["wide"].copy()}
    bad["wide"][-1, -1] = np.nan
    safetensors.numpy.save_file(bad, tmp_path / "bad.safetensors")
    with pytest.warns(fm.FedmeldWarning, match="bad.safetensors.*'wide'"):
        written = fm.aggregate([*paths, tmp_path / "bad.safetensors"], output=tmp_path / "out.npz")
    assert_same(read_model(written), fm.aggregate(models))


def test_a_file_that_changes_between_passes_is_refused(rng, tmp_path):
    paths = [tmp_path / f"{k}.npy" for k in range(3)]
    for path in paths:
        np.save(path, rng.random(600_000))

    class SwapsAFile(fm.Filter):
        def apply(self, cohort, context):
            cohort.norms()
            np.save(tmp_path / "other.npy", np.full(600_000, 1e9))
            (tmp_path / "other.npy").replace(paths[1])
            return cohort

    with pytest.raises(fm.ModelError, match=r"1\.npy' changed"):
        fm.aggregate(paths, SwapsAFile(), output=tmp_path / "out.npy")
    assert sorted(tmp_path.iterdir()) == paths


@pytest.mark.parametrize("moment", [1, 2, 5])
@pytest.mark.parametrize("kept_open", [True, False])
def test_a_file_that_shrinks_in_the_middle_of_a_pass_is_an_error(moment, kept_open, tmp_path, monkeypatch):
    paths, read_into, reads = [tmp_path / f"{k}.npy" for k in range(3)], disk.File.read_into, []
    for path in paths:
        np.save(path, np.ones(1_500_000, np.float32))

    def cutting(file, offset, buffer):
        read_into(file, offset, buffer)
        reads.extend([offset] if file.path == paths[1] and len(buffer) > 100_000 else [])
        if len(reads) == moment:
            os.truncate(paths[1], 100)

    monkeypatch.setenv("FEDMELD_THREADS", "2")
    monkeypatch.setattr(disk.File, "read_into", cutting)
    monkeypatch.setattr(disk, "_may_keep_open", lambda: kept_open)
    with pytest.raises(fm.ModelError, match=r"1\.npy' changed"):
        fm.aggregate(paths, "median", output=tmp_path / "out.npy", memory="24MB")
    assert sorted(tmp_path.iterdir()) == paths


@pytest.mark.parametrize(("code", "is_written"), [(errno.EINVAL, True), (errno.ENOTSUP, True), (errno.EIO, False)])
def test_a_folder_that_cannot_be_synced_is_no_error_but_a_failing_disk_is(code, is_written, tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    with nullcontext() if is_written else pytest.raises(fm.ModelError, match="cannot be written"):
        fm.aggregate([{"w": np.ones(2)}], output=tmp_path / "out")
    assert (tmp_path / "out").exists() == is_written


@pytest.mark.parametrize(
    ("memory", "message"),
    [("lots", "such as"), (0, "such as"), (np.nan, "such as"), ("500", "1 MB"), ("1 MiB", "needs")],
)
def test_a_budget_that_cannot_be_kept_is_refused(memory, message, saved):
    with pytest.raises(fm.InvalidValueError, match=message):
        fm.aggregate(saved[0], memory=memory)


def test_a_server_spools_a_generator_and_reads_paths_in_place(saved, monkeypatch):
    paths, models = saved
    monkeypatch.setattr(intake, "HELD_BYTES", 1_500_000)

    def reusing():
        item = {name: tensor.copy() for name, tensor in models[0].items()}
        for sent in models:
            for name, tensor in sent.items():
                item[name][...] = tensor
            yield fm.Update(item)

    servers = [fm.Server(models[0], "nnm, median") for _ in range(3)]
    for server, updates in zip(servers, (models, reusing(), paths), strict=True):
        server.step(updates)
    assert_same(servers[1].model, servers[0].model)
    assert_same(servers[2].model, servers[0].model)


def test_a_full_disk_is_not_blamed_on_a_client(monkeypatch):
    def full(*_):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(intake, "HELD_BYTES", 0)
    monkeypatch.setattr(disk, "write_fully", full)
    server = fm.Server([1.0], "median")
    with pytest.raises(fm.FedmeldError, match=f"{tempfile.gettempdir()}.*TMPDIR"):
        server.step(fm.Update([2.0]) for _ in range(3))
    assert_array_equal(server.model, [1])


MEASURE = """
import re, numpy as np, fedmeld as fm
from pathlib import Path
from fedmeld.files.models import write_model

def status(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

def growth(call):
    open("/proc/self/clear_refs", "w").write("5")
    before = status("VmRSS")
    call()
    return status("VmHWM") - before
"""
linux = pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="reads Linux's memory figures")


@linux
@pytest.mark.slow
def test_peak_memory_keeps_to_the_budget_when_one_tensor_is_far_larger(python):
    script = """
import torch
values = np.random.default_rng(0).random(25_000_100, np.float32)
for size in (500_000, 25_000_000):
    names = ["0.safetensors", "1.safetensors", "2.npz", "3.pt", "base.safetensors"]
    for k, name in enumerate(names):
        write_model(Path(name), {"w": values[k : k + size]})
    *names, base = names
    runs = {"median": "a.safetensors", "nnm, trimmed_mean, sgd": "b.npz", "geometric_median": "c.pt", "mean": "d"}
    peaks = [growth(lambda: fm.aggregate(names, s, base=base, output=o, memory="50MB")) for s, o in runs.items()]
print(max(peaks))
"""
    assert int(python(MEASURE + script, FEDMELD_THREADS="2")) < 50e6


@linux
@pytest.mark.slow
def test_a_generator_of_a_gigabyte_does_not_fill_a_servers_memory(python):
    script = """
server = fm.Server(np.zeros(5_000_000, np.float32), "median")
server.preview([np.ones(5_000_000, np.float32)] * 3)
print(growth(lambda: server.step(np.full(5_000_000, k, np.float32) for k in range(61))), server.model.mean())
"""
    peak, median = map(float, python(MEASURE + script, FEDMELD_THREADS="2").split())
    assert median == 30
    assert peak < 850e6 < 61 * 20e6


@pytest.mark.slow
def test_a_thousand_files_need_few_descriptors(python):
    script = """
import resource, numpy as np, fedmeld as fm
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
for k in range(1001):
    (np.savez_compressed if k % 2 else np.savez)(f"{k}.npz", w=np.full(140_000, k, np.float32))
print(*np.unique(fm.aggregate([f"{k}.npz" for k in range(1001)], "median", memory="8GB")["w"]))
"""
    assert python(script) == "500.0"
