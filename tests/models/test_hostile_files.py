"""Whatever a file claims, it is read rightly or refused with our own error."""

import io
import json
import os
import zipfile

import numpy as np
import pytest
import torch

import fedmeld as fm
from fedmeld.files.formats import limits
from fedmeld.files.models import read_model


def safetensors_file(shape, offsets, body=8, length=None):
    header = json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": offsets}}).encode()
    return (length or len(header)).to_bytes(8, "little") + header + bytes(body)


def npy_file(shape, descr="<f4"):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": descr, "fortran_order": False, "shape": shape})
    return stream.getvalue() + bytes(8)


def zipped(content, method=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as archive:
        archive.writestr("w.npy", content)
    return stream.getvalue()


def pickled(content, **options):
    torch.save(content, stream := io.BytesIO(), **options)
    return stream.getvalue()


def doubled(times):
    content = [torch.ones(1)]
    for _ in range(times):
        content = [content, content]
    return content


def with_pickle(content):
    """A sound torch file of one tensor of two values, with another pickle."""
    with zipfile.ZipFile(io.BytesIO(pickled(torch.ones(2)))) as source, zipfile.ZipFile(out := io.BytesIO(), "w") as to:
        for name in source.namelist():
            to.writestr(name, content(source.read(name)) if name.endswith(".pkl") else source.read(name))
    return out.getvalue()


def entries(content):
    return lambda: with_pickle(lambda _: b"\x80\x02}" + content + b".")


EXPONENTIAL = b")" + b"q\x00h\x00\x86" * 80  # t = (), and then t = (t, t) again and again

CLAIMS = {
    "made.pt": (entries(b"X\1\0\0\0wctorch\nFloatTensor\nK\x09\x85Rs"), "unsafe"),
    "deep.pt": (entries(b"K\1)" + b"\x85" * 50_000 + b"s"), "nested too deeply"),
    "keys.pt": (entries((EXPONENTIAL + b"K\1s") * 2), "neither names nor numbers"),
    "cycle.pt": (entries(b"q\0(K\1h\0K\2h\0u"), "more than the limit"),
    "wide.pt": (entries(b"K\1(" + b"}" * 2000 + b"ts"), "more than the limit of 1,000"),
    "memo.pt": (entries(b"r\xff\xff\xff\xff"), "no tensor"),
    "beyond.pt": (lambda: with_pickle(lambda p: p.replace(b"K\x00K\x02\x85", b"K\x01K\x02\x85")), "lacks the values"),
    "shape.pt": (lambda: with_pickle(lambda p: p.replace(b"K\x02\x85", EXPONENTIAL + b"\x85")), "impossible shape"),
    "huge.safetensors": (lambda: safetensors_file([10**6, 10**6], [0, 4 * 10**12]), "describes 4,000,000,000,"),
    "lying.safetensors": (lambda: safetensors_file([10**6, 10**6], [0, 8]), "does not fit"),
    "empty.safetensors": (lambda: safetensors_file([0, 10**30], [0, 0], 0), "impossible shape"),
    "negative.safetensors": (lambda: safetensors_file([-1, -2], [0, 8]), "impossible shape"),
    "before.safetensors": (lambda: safetensors_file([2], [-8, 0], 0), "overlap"),
    "long.safetensors": (lambda: safetensors_file([2], [0, 8], length=2**62), "longer than the file"),
    "deep.safetensors": (lambda: (10**5).to_bytes(8, "little") + b"[" * 10**5, "not JSON"),
    "huge.npy": (lambda: npy_file((10**6, 10**6)), "describes 4,000,000,000,"),
    "objects.npy": (lambda: npy_file((1,), "|O"), "unsafe"),
    "huge.npz": (lambda: zipped(npy_file((10**6, 10**6)), zipfile.ZIP_DEFLATED), "describes 4,000,000,000,"),
    "bzip.npz": (lambda: zipped(npy_file((2,)), zipfile.ZIP_BZIP2), "deflate"),
    "flipped.npz": (lambda: zipped(npy_file((2,))).replace(b"\n" + bytes(8), b"\n" + b"\1" * 8), "CRC"),
    "expanded.pt": (lambda: pickled({"w": torch.ones(1).expand(10**6, 10**6)}), "would expand"),
    "short.pt": (lambda: pickled(torch.ones(9), _use_new_zipfile_serialization=False)[:-4], "describes"),
    "doubled.pt": (lambda: pickled(doubled(25)), "more than the limit"),
    "bytes.pt": (lambda: pickled({"w": bytearray(3)}), "unsafe"),
    "sparse.pt": (lambda: pickled({"w": torch.eye(2).to_sparse()}), "not a dense array"),
    "meta.pt": (lambda: pickled({"w": torch.ones(2, device="meta")}), "'w'"),
}


@pytest.mark.parametrize("name", CLAIMS)
def test_a_false_claim_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MOST_TENSORS", 1000)
    make, message = CLAIMS[name]
    (tmp_path / name).write_bytes(make())
    with pytest.raises(fm.ModelError, match=f"{name}.*{message}"):
        fm.aggregate([tmp_path / name])


def test_an_archive_may_expand_only_so_far(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "zeros.npz", w=np.zeros(10**6))
    assert not fm.aggregate([tmp_path / "zeros.npz"])["w"].any()
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 10**6)
    with pytest.raises(fm.ModelError, match="would expand to 9 MB"):
        fm.aggregate([tmp_path / "zeros.npz"])


def test_a_torch_file_that_was_zipped_again_is_read_rightly(tmp_path):
    model = {"a": torch.arange(3.0), "b": torch.arange(5.0) + 7}
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with (
            zipfile.ZipFile(io.BytesIO(pickled(model))) as source,
            zipfile.ZipFile(tmp_path / "a.pt", "w", method) as to,
        ):
            for name in source.namelist():
                to.writestr(name, source.read(name))
        torch.testing.assert_close(read_model(tmp_path / "a.pt"), model)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe.safetensors")
    server = fm.Server([1.0])
    assert "not a regular file" in server.step([[2.0], tmp_path / "pipe.safetensors"]).rejected["1"]
