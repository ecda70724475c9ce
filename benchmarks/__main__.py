"""`python -m benchmarks [SUITE ...]`: run the suites named, or all, each in a process of its own.

A suite is a module in this folder with a `main()` and the line `IN_BENCH = True`.
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
_OFFLINE = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "RAY_USAGE_STATS_ENABLED": "0"}


def suites():
    """Found by their text, because importing them all would load every peer."""
    marked = re.compile(r"^IN_BENCH = True\b", re.MULTILINE)
    return [path.stem for path in sorted(ROOT.glob("benchmarks/*.py")) if marked.search(path.read_text())]


def run(suite):
    print(f"\n## {suite}", flush=True)
    began = time.perf_counter()
    # The suites share tests/peers.py and tests/isolation.py.
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", f"from benchmarks.{suite} import main; main()"]
    status = subprocess.run(command, cwd=ROOT, env=os.environ | _OFFLINE | {"PYTHONPATH": path}).returncode
    print(f"\n{suite} {'failed after' if status else 'took'} {time.perf_counter() - began:.0f} s", flush=True)
    return status == 0


if __name__ == "__main__":
    known = suites()
    if unknown := [name for name in sys.argv[1:] if name not in known]:
        sys.exit(f"There is no suite {unknown[0]!r}. The suites are {', '.join(known)}.")
    if failed := [suite for suite in sys.argv[1:] or known if not run(suite)]:
        sys.exit(f"Failed: {', '.join(failed)}")
