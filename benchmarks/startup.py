"""How long a new process takes to give its first result."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Table, best_time, duration

IN_BENCH = True

_MERGE = "import numpy as np, fedmeld as fm; fm.aggregate(np.random.rand(10, 100_000).astype('f4'), {!r})"


def _seconds(command, most, **variables):
    environment = os.environ | variables
    return best_time(
        lambda: subprocess.run(command, env=environment, check=True, capture_output=True), cap=3, most=most
    )[0]


def main():
    results = Table("A new process, from its start to its exit", "job", "fedmeld")
    for strategy in "mean", "median", "multi_krum":
        command = [sys.executable, "-c", _MERGE.format(strategy)]
        with tempfile.TemporaryDirectory() as cache:
            first, later = (_seconds(command, most, NUMBA_CACHE_DIR=cache) for most in (1, 3))
        results.row(f"{strategy}, first ever: compiles", duration(first), target="< 10 s", passed=first < 10)
        results.row(f"{strategy}, later", duration(later), target="< 1.5 s", passed=later < 1.5)
    seconds = _seconds([Path(sys.executable).with_name("fedmeld"), "--help"], 5)
    results.row("`fedmeld --help`", duration(seconds), target="< 0.4 s", passed=seconds < 0.4)
