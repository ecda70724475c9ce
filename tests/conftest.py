import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def rng():
    return np.random.default_rng(20240607)


@pytest.fixture
def python(tmp_path):
    """Run a script in a new process, and give what it printed."""

    def run(script, *arguments, **environment):
        variables = os.environ | {"PYTHONPATH": str(Path(__file__).parent)} | environment
        command = [sys.executable, "-c", script, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, env=variables, cwd=tmp_path, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def fedmeld(monkeypatch, capsys, tmp_path):
    """Run the command in this process, in a scratch folder. Gives its exit code, stdout and stderr."""
    from fedmeld.cli.main import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fedmeld", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run
