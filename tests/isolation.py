"""The one way in which tests and benchmarks start Flower or Ray: with no outside traffic.

Ray asks cloud metadata addresses unless its bootstrap file exists, and Flower sends telemetry.
"""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="Ray has no build for this Python or platform")

_LOOPBACK_ONLY = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@cache
def _namespace():
    with suppress(FileNotFoundError):
        if subprocess.run([*_LOOPBACK_ONLY, "true"], capture_output=True).returncode == 0:
            return _LOOPBACK_ONLY
    return []


def run_isolated(command, timeout=300, cwd=None, **variables):
    """Run a command, and all that it starts, in a scratch home and, where permitted, with only loopback."""
    with tempfile.TemporaryDirectory(prefix="fm", ignore_cleanup_errors=True) as scratch:  # short, for Ray's sockets
        Path(scratch, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        environment = os.environ | {
            "HOME": scratch,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(map(str, (Path(__file__).parent, Path(__file__).parent.parent))),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TMPDIR": scratch,
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "FLWR_HOME": f"{scratch}/flwr",
        }
        output = Path(scratch, "output")
        with output.open("w") as file:
            process = subprocess.Popen(
                [*_namespace(), *map(str, command)],
                env=environment | variables,
                cwd=cwd,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        printed = output.read_text(errors="replace")
        assert process.wait() == 0, printed[-6000:]
        return printed
