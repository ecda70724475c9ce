"""A comparison on two real Ray nodes on loopback. Run it only through `run_isolated`."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

import fedmeld as fm

HERE = Path.cwd()


class Witnessed(fm.Attack):
    """Notes the node that it runs on, and kills the first worker to reach it."""

    def forge(self, view):
        if ray.is_initialized():
            (HERE / f"node-{ray.get_runtime_context().get_node_id()}").touch()
            with suppress(FileExistsError):
                (HERE / "kill").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
        return -view.mean


def table(**where):
    settings = {"clients": 8, "rounds": 10, "seeds": 6, "partitions": "iid", "output": None}
    comparison = fm.compare(strategies=["mean", "robust"], attacks=[Witnessed()], **settings, **where)
    return [(s.strategy, s.worst, s.spread, s.clean, s.merits, s.failure) for s in comparison.ranking]


local = table(jobs=1)
node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
try:
    cluster.add_node(**node)
    assert table(ray=cluster.address) == local
finally:
    cluster.shutdown()
print(f"the same table from {len(list(HERE.glob('node-*')))} nodes, after {len(list(HERE.glob('kill')))} kill")
