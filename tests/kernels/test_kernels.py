import ctypes
import mmap
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

import fedmeld as fm
from fedmeld.kernels import threads

STRATEGIES = ["mean", "trimmed_mean", "multi_krum", "geometric_median", "arc, nnm, median", "caf"]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_value_is_read_exactly(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(values)
    wide = values[finite].astype(np.float64)
    assert_array_equal(fm.aggregate([values[finite], np.zeros_like(wide)], weights=[1, 0]), wide)
    for value in values[~finite][[0, 1, -1]]:
        with pytest.raises(fm.RoundError, match="NaN or infinity"):
            fm.aggregate([np.array([value], dtype)])


@pytest.mark.parametrize("count", range(3, 18))
def test_the_network_sorts_every_input_of_zeros_and_ones(count):
    """By the zero-one principle, it then sorts every input."""
    bits = (np.arange(2**count) >> np.arange(count)[:, None] & 1).astype(np.float32)
    for f in range((count + 1) // 2):
        expected = np.sort(bits, axis=0)[f : count - f].mean(axis=0, dtype=np.float64)
        assert np.abs(fm.aggregate(bits, fm.TrimmedMean(f=f)) - expected).max() < 1e-7


@pytest.mark.parametrize("strategy", ["mean", "median", "krum", "cge"])
def test_nothing_past_a_tensor_is_read(strategy):
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    page = np.frombuffer(memory, np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.ctypes.data + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    last = page[mmap.PAGESIZE - 21 * 4 : mmap.PAGESIZE].view(np.float32)
    last[:] = 1
    assert_array_equal(fm.aggregate([last] * 5, strategy, base=last), last)


@pytest.mark.parametrize("shape", [(12, 700_001), (530, 5000)])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_bits_do_not_depend_on_threads(strategy, shape, rng, monkeypatch):
    models, results = rng.standard_normal(shape), []
    for count in (1, 2, 5):
        monkeypatch.setenv("FEDMELD_THREADS", str(count))
        with threadpool_limits(min(count, 2)):
            results.append(fm.aggregate(models, strategy, base=np.zeros(shape[1])))
    assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()


def test_calls_from_several_threads_agree_and_restore_blas(rng):
    models, before = rng.standard_normal((11, 400_000), np.float32), threadpool_info()

    def merge(strategy):
        return fm.aggregate(models, strategy, base=models[0])

    with ThreadPoolExecutor(6) as pool:
        assert_array_equal(list(pool.map(merge, STRATEGIES * 2)), list(map(merge, STRATEGIES)) * 2)
    assert all(library in threadpool_info() for library in before)


def test_an_error_in_one_job_stops_the_pass():
    done = []
    with pytest.raises(ZeroDivisionError):
        threads.run(lambda job: 1 / (job - 3), range(100_000), done.append)
    assert len(done) == 3


MERGE = """
import sys, numpy as np, fedmeld as fm
x = np.random.default_rng(0).random((9, 300_000)).astype(sys.argv[1] if sys.argv[1:] else "f4")
def right():
    distances = np.sort(((x[:, None, :] - x) ** 2).sum(axis=2, dtype="f8"), axis=1)
    return (np.array_equal(fm.aggregate(x, "median"), np.median(x, axis=0))
            and np.array_equal(fm.aggregate(x, "krum(f=1)"), x[distances[:, :7].sum(axis=1).argmin()]))
print(right())
"""


@pytest.mark.slow
def test_works_after_fork(python):
    script = (
        MERGE + "import os\nsys.stdout.flush()\nif not os.fork(): os._exit(0 if right() else 1)\nprint(os.wait()[1])"
    )
    assert python(script).split() == ["True", "0"]


@pytest.mark.slow
def test_processes_share_a_cold_cache(python, tmp_path):
    def run(dtype):
        return python(MERGE, dtype, NUMBA_CACHE_DIR=str(tmp_path / "cache"))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, ["f4", "f8", "f4"])) == ["True"] * 3
    cached = {path: path.stat().st_mtime for path in tmp_path.rglob("*.nb?")}
    assert run("f4") == run("f8") == "True"
    assert cached == {path: path.stat().st_mtime for path in tmp_path.rglob("*.nb?")} != {}


@pytest.mark.slow
def test_a_read_only_install_on_a_processor_without_wide_vectors(python, tmp_path):
    package = shutil.copytree(Path(fm.__file__).parent, tmp_path / "fedmeld", ignore=lambda *_: ["__pycache__"])
    (package / "kernels" / "__pycache__").touch()  # a file where the cache would go stops even root
    nowhere = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], os.devnull)
    printed = python(MERGE + "print(fm.__file__)", NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR="", **nowhere)
    assert printed.split() == ["True", str(package / "__init__.py")]
    assert not list(package.rglob("*.nbc"))


@pytest.mark.slow
def test_importing_loads_no_heavy_library(python):
    heavy = {"numba", "torch", "flwr", "ray", "sklearn", "duckdb", "plotly", "ml_dtypes", "scipy"}
    loaded = python("import sys; from fedmeld import *; Strategy('robust'); print(*sys.modules)").split()
    assert "fedmeld.strategy" in loaded
    assert heavy.isdisjoint(loaded)
