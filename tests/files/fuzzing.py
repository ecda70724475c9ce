"""Random damage to all that we read. `python tests/files/fuzzing.py ROUNDS SEED [NAME...]` runs it for longer."""

import argparse
import io
import json
import sys
import tempfile
import time
import warnings
import zipfile
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

import fedmeld as fm
from fedmeld.files.models import read_model

MODEL = {"w": np.arange(6, dtype="f4").reshape(2, 3), "n": np.arange(2)}
NOTABLE = [*b'\0\1\x7f\x80\xff9-,"[{ ()]}.0QRbhqKJtu\x85\x86']


def saved(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


def checkpoint(**options):
    weights = {"w": torch.tensor(MODEL["w"]).T, "p": torch.nn.Parameter(torch.ones(2)), "a": np.ones(2)}
    settings = {"args": argparse.Namespace(lr=np.float64(1)), "path": Path("a"), "t": torch.ones(1)}
    content = {"state_dict": weights, "hyper_parameters": settings, "pytorch-lightning_version": "2"}
    return saved(lambda stream: torch.save(content, stream, **options))


def weights_h5():
    with tempfile.TemporaryDirectory() as folder:
        return fm.aggregate([{"layers/dense/vars/0": MODEL["w"]}], output=Path(folder, "a.weights.h5")).read_bytes()


def keras_file():
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("config.json", json.dumps({"class_name": "Dense", "config": {"name": "a", "layers": [{}]}}))
        archive.writestr("model.weights.h5", weights_h5())
    return stream.getvalue()


SAMPLES = {
    "a.safetensors": lambda: safetensors.numpy.save(MODEL),
    "a.npy": lambda: saved(lambda stream: np.save(stream, MODEL["w"])),
    "a.npz": lambda: saved(lambda stream: np.savez(stream, **MODEL)),
    "compressed.npz": lambda: saved(lambda stream: np.savez_compressed(stream, **MODEL)),
    "a.ckpt": checkpoint,
    "protocol5.ckpt": lambda: checkpoint(pickle_protocol=5),
    "old.ckpt": lambda: checkpoint(_use_new_zipfile_serialization=False),
    "update": lambda: bytes(fm.Update(MODEL, 3, "oslo", {"loss": 1}, steps=2, round=0, unchanged=("n",))),
    "a.weights.h5": weights_h5,
    "a.keras": keras_file,
}


def damaged(content, rng):
    """Half the time, a zip file keeps its checksums right, so that the damage reaches what is inside."""
    if content.startswith(b"PK") and rng.random() < 0.5:
        with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
            chosen = source.namelist()[rng.integers(len(source.namelist())) * rng.integers(2)]
            for name in source.namelist():
                archive.writestr(name, damaged(source.read(name), rng) if name == chosen else source.read(name))
        return out.getvalue()
    content = bytearray(content)
    for _ in range(rng.integers(1, 3)):
        (at, other), length = rng.integers(len(content) + 1, size=2), rng.integers(1, 9)
        changes = [(1, [rng.choice(NOTABLE)]), (1, rng.bytes(1)), (length, b""), (0, content[other : other + length])]
        removed, added = changes[rng.choice(4, p=[0.45, 0.35, 0.1, 0.1])]
        content[at : at + removed] = added
    return bytes(content)


def fuzz(name, rounds, seed, folder):
    """How many were refused, and the longest time. Any error but ours escapes."""
    rng, sound, refusals, longest = np.random.default_rng(seed), SAMPLES[name](), 0, 0
    for _ in range(rounds):
        content, began = damaged(sound, rng), time.process_time()
        try:
            with warnings.catch_warnings(action="ignore"):
                if name == "update":
                    fm.Server(MODEL).step([fm.Update.from_bytes(content)])
                else:
                    (folder / name).write_bytes(content)
                    read_model(fm.aggregate([folder / name], output=folder / f"out-{name}"))
        except fm.FedmeldError:
            refusals += 1
        longest = max(longest, time.process_time() - began)
    return refusals, longest


if __name__ == "__main__":
    import faulthandler
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30, 3 * 2**30))
    rounds, seed = map(int, sys.argv[1:3])
    for name in sys.argv[3:] or SAMPLES:
        faulthandler.dump_traceback_later(120 + rounds, exit=True)
        with tempfile.TemporaryDirectory() as folder:
            print(
                name,
                "refused {} of {rounds}, longest {:.2f} s".format(
                    *fuzz(name, rounds, seed, Path(folder)), rounds=rounds
                ),
                flush=True,
            )
