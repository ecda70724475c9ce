"""Starts real Flower processes on loopback. Run it only through `run_isolated`, which also ends them."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
EXAMPLE = HERE.parent.parent / "examples" / "flower-app"


def wait_for(condition):
    while not condition():
        time.sleep(0.1)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def superlink(*options):
    port, home = free_port(), Path(os.environ["FLWR_HOME"])
    home.mkdir(exist_ok=True)
    config = f'[superlink]\ndefault = "loop"\n[superlink.loop]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    (home / "config.toml").write_text(config)
    subprocess.Popen(["flower-superlink", "--insecure", "--host", "127.0.0.1", "--port", str(port), *options])

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_for(listening)
    return port


def run(app, config, *options):
    return subprocess.Popen(["flwr", "run", app, "loop", "--stream", "--run-config", config, *options])


def simulation(folder):
    subprocess.run([sys.executable, EXAMPLE / "make_data.py", folder], check=True)
    superlink("--simulation")
    run(EXAMPLE, f"folder='{folder}' rounds=6", "--federation-config", "num-supernodes=3").wait()


def deployment(folder):
    link = f"127.0.0.1:{superlink()}"
    for name in ("oslo", "lima", "broken"):
        where = ["--superlink", link, "--host", "127.0.0.1", "--port", str(free_port())]
        subprocess.Popen(["flower-supernode", "--insecure", *where, "--node-config", f"name='{name}'"])
    first, pid = run(HERE / "deployed", f"folder='{folder}' stall=3"), Path(folder, "pid")
    wait_for(lambda: pid.exists() and pid.read_text().endswith("\n"))
    os.kill(int(pid.read_text()), signal.SIGKILL)
    first.kill()
    run(HERE / "deployed", f"folder='{folder}'").wait()


if __name__ == "__main__":
    {"simulation": simulation, "deployment": deployment}[sys.argv[1]](sys.argv[2])
