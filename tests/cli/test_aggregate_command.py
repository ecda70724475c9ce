import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors import safe_open

import fedmeld as fm

WRITERS = {
    ".safetensors": safetensors.torch.save_file,
    ".npz": lambda model, path: np.savez(path, **model),
    ".pt": torch.save,
    ".PTH": lambda model, path: torch.save({"epoch": 3, "model_state_dict": model, "note": "best"}, path),
    ".bin": torch.save,
}
READERS = {".safetensors": safetensors.torch.load_file, ".npz": np.load, ".pt": torch.load}


def model(value):
    return {
        "w": torch.full((2, 300), float(value)),
        "half": torch.full((3,), value, dtype=torch.float16),
        "n": torch.tensor(7),
    }


def sites(suffix=".safetensors", values=(1, 2, 9)):
    for k, value in enumerate(values):
        WRITERS[suffix](model(value), f"site{k}{suffix}")
    return [f"site{k}{suffix}" for k in range(len(values))]


@pytest.mark.parametrize("target", READERS)
@pytest.mark.parametrize("source", WRITERS)
def test_every_format_in_and_out(fedmeld, source, target):
    code, out, err = fedmeld("aggregate", *sites(source), "-o", f"out{target}", "--weights", "2, 1,1")
    assert (code, err) == (0, "")
    assert out.splitlines()[1].split() == [f"site0{source}", "50.0%"]
    merged = {name: torch.as_tensor(tensor) for name, tensor in READERS[target](f"out{target}").items()}
    torch.testing.assert_close(merged, model(3.25), rtol=0, atol=0)
    Path("usual").touch()
    assert Path(f"out{target}").stat().st_mode == Path("usual").stat().st_mode


@pytest.mark.parametrize("middle", ["npy", "npz", "safetensors", "pt"])
def test_bfloat16_and_fortran_order_survive_any_format(fedmeld, middle):
    values = torch.arange(6.0).reshape(2, 3).T.bfloat16()
    torch.save(values, "a.pt")
    assert (
        fedmeld("aggregate", "a.pt", "-o", f"b.{middle}")[0]
        == fedmeld("aggregate", f"b.{middle}", "-o", "c.pt")[0]
        == 0
    )
    result = torch.load("c.pt")
    torch.testing.assert_close(result["array"] if isinstance(result, dict) else result, values, rtol=0, atol=0)


def test_a_checkpoint_keeps_every_state_dict_and_drops_its_training_state(fedmeld):
    training = {"epoch": 3, "optimizer": {"state": {0: model(0)}}, "metrics": {"loss": torch.tensor(0.5)}}
    for value in (1, 3):
        torch.save({"model": model(value), "head": model(2 * value), **training}, f"{value}.pt")
    assert fedmeld("aggregate", "1.pt", "3.pt", "-o", "out.pt")[0] == 0
    torch.testing.assert_close(torch.load("out.pt"), {"model": model(2), "head": model(4)})


@pytest.mark.skipif(os.name == "nt", reason="Windows has no POSIX modes")
@pytest.mark.parametrize("output", ["out.safetensors", "out.npz", "out"])
def test_a_private_output_stays_private_while_it_is_replaced(fedmeld, output):
    modes = []

    class Watches(fm.Filter):
        def apply(self, cohort, context):
            modes.extend(path.stat().st_mode & 0o077 for path in Path().glob(".*.partial"))
            return cohort

    fm.aggregate(sites(), output=output).chmod(0o700)
    assert fm.aggregate(sites(), Watches(), output=output).stat().st_mode & 0o777 == 0o700
    assert set(modes) == {0}


def test_json_tells_influence_and_what_was_left_out(fedmeld):
    code, out, err = fedmeld("aggregate", *sites(values=(1, 2, 9, np.nan)), "-o", "out.npz", "-s", "median", "--json")
    summary = json.loads(out)
    assert summary["influence"] == {"site0.safetensors": 0, "site1.safetensors": 1, "site2.safetensors": 0}
    assert "NaN" in summary["left_out"]["site3.safetensors"]
    assert (code, summary["f"], "site3" in err) == (0, 1, True)


def test_metadata_that_loaders_need_is_kept_and_one_sites_notes_are_not(fedmeld):
    for k, metadata in enumerate([{"site": "oslo"}, {"format": "pt", "arch": "mlp"}, {"arch": "mlp"}]):
        safetensors.torch.save_file(model(k), f"{k}.safetensors", metadata)
    fedmeld("aggregate", "0.safetensors", "1.safetensors", "2.safetensors", "-o", "out.safetensors")
    assert safe_open("out.safetensors", "pt").metadata() == {"format": "pt", "arch": "mlp"}


DAMAGE = {
    "empty": lambda content: b"",
    "truncated|damaged": lambda content: content[: len(content) // 2],
    "damaged": lambda content: b"<html>404</html>" * 9,
    "Git LFS": lambda content: b"version https://git-lfs.github.com/spec/v1\n",
}


def refused(fedmeld, *arguments):
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    code, out, err = fedmeld("aggregate", *arguments)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert len(err) < 300
    assert before == {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    return err


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("suffix", WRITERS)
def test_a_damaged_file_gets_one_line_and_nothing_is_written(fedmeld, suffix, damage):
    files = sites(suffix)
    Path(files[1]).write_bytes(DAMAGE[damage](Path(files[1]).read_bytes()))
    message = refused(fedmeld, *files, "-o", "out.npz")
    assert files[1] in message
    assert any(word in message for word in damage.split("|"))


def test_other_mistakes_get_one_line(fedmeld):
    files = sites()
    np.savez("other.npz", **model(1) | {"w": np.ones(3, "f4")})
    torch.save(torch.nn.Linear(1, 1), "whole.pt")
    Path("link.safetensors").symlink_to(files[0])
    os.link(files[0], "hard.safetensors")
    for arguments, expected in [
        (["other.npz", "-o", "out.npz"], "'other.npz': tensor 'w' has shape (3,), not (2, 300)"),
        (["whole.pt", "-o", "out.npz"], "state_dict"),
        (["missing.npz", "-o", "out.npz"], "No such file"),
        (["link.safetensors", "-o", "out.npz"], "given twice"),
        (["-o", files[2]], "overwrite the input"),
        (["-o", "link.safetensors"], "overwrite the input"),
        (["-o", "hard.safetensors"], "overwrite the input"),
        (["-o", "other.npz", "--base", "other.npz"], "overwrite the input"),
        (["-o", "out.txt"], "must end in"),
        (["-o", "out.npy"], "holds one array"),
        (["-o", "nowhere/out.npz"], "folder does not exist"),
        (["-o", "out.npz", "--weights", "1,x,2"], "numbers with commas"),
        (["-o", "out.npz", "--weights", "1,2"], "3 models but 2 weights"),
        (["-o", "out.npz", "-s", "krumm"], "Did you mean 'krum'"),
        (["-o", "out.npz", "--import", "absent"], "Cannot import"),
    ]:
        assert expected in refused(fedmeld, *files, *arguments)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_only_force_replaces_a_file_that_no_merge_wrote(fedmeld):
    files = sites()
    assert "--force" in refused(fedmeld, "-o", *files)
    assert "--force" in refused(fedmeld, *files[1:], "-o", files[0])
    assert "overwrite the input" in refused(fedmeld, *files, "-o", files[0], "--force")
    assert fedmeld("aggregate", *files[1:], "-o", files[0], "--force")[0] == 0
    assert READERS[".safetensors"](files[0])["half"].tolist() == [5.5] * 3


@pytest.fixture
def remembers(tmp_path):
    try:
        os.setxattr(tmp_path, "user.test", b"")
    except (AttributeError, OSError):
        pytest.skip("needs extended attributes")


@pytest.mark.usefixtures("remembers")
def test_a_rerun_replaces_its_own_output_until_someone_changes_it(fedmeld):
    files = sites()
    for arguments in ([*files, "-o", "out.npz"], ["-o", "out.npz", *files], [*sites(".pt"), "-o", "out.npz"]):
        assert fedmeld("aggregate", *arguments)[0] == 0
    np.savez("out.npz", tuned=1)
    assert "--force" in refused(fedmeld, *files, "-o", "out.npz")


@pytest.mark.usefixtures("remembers")
@pytest.mark.parametrize("suffix", [".safetensors", ""])
def test_a_glob_neither_replaces_nor_recounts_earlier_outputs(fedmeld, suffix):
    files, regions = sites(), [f"region{k}{suffix}" for k in range(3)]
    for file, region in zip(files, regions, strict=True):
        assert fedmeld("aggregate", file, "-o", region)[0] == 0
    before = contents()
    assert "--force" in refused(fedmeld, "-o", *regions)
    assert "count twice" in refused(fedmeld, *files, regions[0], "-o", "again.npz")
    assert "overwrite the input" in refused(fedmeld, *files, regions[0], "-o", regions[0])
    assert contents() == before
    assert fedmeld("aggregate", *regions, "-o", "all.npz")[0] == 0
    assert fedmeld("aggregate", *files, "--base", regions[0], "-o", "next.npz")[0] == 0


def test_paths_work_from_python_too(fedmeld):
    assert fm.aggregate([Path(name) for name in sites()], "median")["half"].tolist() == [2, 2, 2]


def test_names_cannot_steer_the_terminal(fedmeld):
    np.save("[red]\x1b[2J.npy", np.ones(2))
    assert "[red]\\x1b[2J.npy" in fedmeld("aggregate", "[red]\x1b[2J.npy", "-o", "out.npy")[1]


def test_list_and_version(fedmeld):
    steps = {step["name"]: step for step in json.loads(fedmeld("list", "--json")[1])}
    assert (steps["trimmed_mean"]["kind"], steps["trimmed_mean"]["arguments"]) == ("rule", "f=0.2, weighted=False")
    assert "multi_krum" in fedmeld("list")[1]
    assert fedmeld("--version")[:2] == (0, f"fedmeld {fm.__version__}\n")
