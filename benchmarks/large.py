"""Merging models from files: time beside the same merge in memory, peak memory, and perplexity.

It writes 30 perturbed copies of a real language model, 8 GB, to a temporary folder, and holds as much
in memory for the comparison. Give a folder as the argument to keep the copies between runs.
"""

import math
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import fedmeld as fm
from benchmarks.harness import Table, best_time, duration, megabytes
from fedmeld.files.models import read_model, write_model

IN_BENCH = True

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS, HOSTILE = 30, 5
STRATEGIES = "median", "nnm(f=5), trimmed_mean(f=5)"
WEIGHTS = "model.safetensors"

# A child's own figure: `ru_maxrss` would include this process's memory at the fork.
COMMAND = """
import atexit, re, sys
from fedmeld.cli.main import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]))
main()
"""


def make_copies(original, folders):
    """Honest copies get noise of 2% of each tensor's spread. Hostile ones also flip the sign and double."""
    model = read_model(original)
    rng = np.random.default_rng(0)
    noise = rng.standard_normal(2 * max(tensor.size for tensor in model.values()), np.float32)
    spreads = {name: np.float32(0.02 * tensor.astype(np.float32).std()) for name, tensor in model.items()}
    for k, folder in enumerate(folders):
        if (folder / WEIGHTS).exists():
            continue
        shutil.copytree(original, folder, ignore=shutil.ignore_patterns(WEIGHTS), dirs_exist_ok=True)
        copy = {}
        for name, tensor in model.items():
            start = rng.integers(len(noise) - tensor.size)
            values = noise[start : start + tensor.size].reshape(tensor.shape) * spreads[name]
            values += tensor.astype(np.float32) * (-2 if k < HOSTILE else 1)
            copy[name] = values.astype(tensor.dtype)
        write_model(folder / WEIGHTS, copy, {"format": "pt"})


def command_peak(inputs, strategy, output, *options):
    arguments = ["aggregate", *map(str, inputs), "-s", strategy, "-o", str(output), *options]
    done = subprocess.run([sys.executable, "-c", COMMAND, *arguments], capture_output=True, text=True, check=True)
    return 1024 * int(done.stdout.split()[-1])


def perplexity(folder):
    """On the first 512 tokens of this project's licence."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    tokens = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids[:, :512]
    with torch.no_grad():
        return math.exp(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens, labels=tokens).loss)


def speed(folders, scratch):
    table = Table("30 × 135M bfloat16", "strategy", "page cache", "in memory", "files to a folder", "rate", "ratio")
    models = [read_model(folder) for folder in folders]
    size = sum(tensor.nbytes for model in models for tensor in model.values())

    def compare(strategy, cache, runs):
        held, filed = math.inf, math.inf
        for _ in range(runs):
            held = min(held, best_time(partial(fm.aggregate, models, strategy), most=1)[0])
            filed = min(filed, best_time(partial(fm.aggregate, folders, strategy, output=scratch / "timed"), most=1)[0])
            shutil.rmtree(scratch / "timed")
        evaluated_clients = (
            {"target": "≤ 1.5×", "passed": filed <= 1.5 * held} if strategy != "mean" and cache != "cold" else {}
        )
        rate = f"{size / filed / 1e9:.2g} GB/s"
        table.row(strategy, cache, duration(held), duration(filed), rate, f"{filed / held:.2f}×", **evaluated_clients)

    for strategy in ("mean", *STRATEGIES):
        compare(strategy, "warm from writing", 3)
    for folder in folders:
        with (folder / WEIGHTS).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    compare("median", "cold", 1)
    for strategy in STRATEGIES:
        compare(strategy, "warm from reading", 3)


def quality(original, folders, scratch):
    table = Table("The whole command, five copies hostile", "strategy", "peak resident", "perplexity")
    before = perplexity(original)
    table.row("the original", "", f"{before:.4g}")
    for strategy in ("mean", *STRATEGIES):
        peak, after = command_peak(folders, strategy, scratch / "merged"), perplexity(scratch / "merged")
        evaluated_clients = {"target": "< 1 GB; within 1%", "passed": peak < 1e9 and after < 1.01 * before}
        table.row(strategy, megabytes(peak), f"{after:.4g}", **(evaluated_clients if strategy in STRATEGIES else {}))


def growth(folders, scratch):
    """Smaller models are the first layers of the copies."""
    table = Table("Peak resident memory of the command's median", "parameters", "input", "budget", "peak resident")
    for layers in (2, 8, None):
        inputs = folders if layers is None else [scratch / f"part{k}.safetensors" for k in range(CLIENTS)]
        prefixes = tuple(f"model.layers.{layer}." for layer in range(layers or 0))
        for folder, path in zip(folders, inputs if layers else (), strict=False):
            write_model(path, {name: t for name, t in read_model(folder).items() if name.startswith(prefixes)})
        count = sum(tensor.size for tensor in read_model(inputs[0]).values())
        for memory in ("1GB", "100MB"):
            peak = command_peak(inputs, "median", scratch / "merged.safetensors", "--memory", memory)
            table.row(f"{count / 1e6:.0f}M", megabytes(2 * CLIENTS * count), memory, megabytes(peak))


def many_files(scratch):
    table = Table("1,000 files × 1M bfloat16, warm page cache", "strategy", "files to a file", "rate")
    from ml_dtypes import bfloat16

    values = np.random.default_rng(0).standard_normal(2_000_000).astype(bfloat16)
    paths = [scratch / f"site{k}.safetensors" for k in range(1000)]
    for k, path in enumerate(paths):
        write_model(path, {"w": values[1000 * k :][:1_000_000]})
    for strategy in ("mean", "median", "nnm(f=100), trimmed_mean(f=100)"):
        seconds, _ = best_time(partial(fm.aggregate, paths, strategy, output=scratch / "many.safetensors"), cap=3)
        table.row(strategy, duration(seconds), f"{2 / seconds:.2g} GB/s")


def adapters(original, scratch):
    table = Table("30 adapters of rank 16 on every linear layer", "strategy", "rank", "folders to a folder")
    rng = np.random.default_rng(0)
    shapes = {name.removesuffix(".weight"): t.shape for name, t in read_model(original).items() if "_proj" in name}
    folders = [scratch / f"adapter{k}" for k in range(CLIENTS)]
    for folder in folders:
        folder.mkdir()
        (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 16, "lora_alpha": 32}')
        factors = {
            f"base_model.model.{module}.lora_{factor}.weight": rng.standard_normal(shape, np.float32)
            for module, (rows, columns) in shapes.items()
            for factor, shape in (("A", (16, columns)), ("B", (rows, 16)))
        }
        write_model(folder / "adapter_model.safetensors", factors)
    for strategy, rank in (("mean", None), ("krum", None), ("mean", 16)):
        seconds, _ = best_time(partial(fm.aggregate, folders, strategy, rank=rank, output=scratch / "adapter"))
        table.row(strategy, rank or "exact", duration(seconds))


def main(kept=None):
    from huggingface_hub import snapshot_download

    original = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", WEIGHTS], ignore_patterns="*/*"))
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        folders = [Path(kept or name, f"client{k}") for k in range(CLIENTS)]
        make_copies(original, folders)
        speed(folders, scratch)
        quality(original, folders, scratch)
        growth(folders, scratch)
        many_files(scratch)
        adapters(original, scratch)


if __name__ == "__main__":
    main(*sys.argv[1:])
