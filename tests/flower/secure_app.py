"""An app on Flower's own SecAgg+. As a script, which only `run_isolated` may start, it runs a real simulation."""

import sys

import numpy as np
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp

from fedmeld.flower.mods import secaggplus_mod
from fedmeld.flower.server import MeldStrategy


def client_app(train, mod=secaggplus_mod):
    """`train(site, model)` gives the trained arrays. The sites' sizes differ widely."""

    def client(context):
        site = int(context.node_config["partition-id"])

        class Plain(NumPyClient):
            def fit(self, parameters, config):
                return train(site, parameters), 1 + 90 * site, {"name": f"site{site}"}

        return Plain().to_client()

    return ClientApp(client, mods=[mod])


def serve(grid, context, text, initial, sites, rounds, workflow=None, **options):
    strategy = MeldStrategy(
        text, initial_parameters=ndarrays_to_parameters(initial), min_available_clients=sites, **options
    )
    secure = SecAggPlusWorkflow(**{"num_shares": 1.0, "reconstruction_threshold": 0.5} | (workflow or {}))
    DefaultWorkflow(secure)(grid, LegacyContext(context, ServerConfig(rounds), strategy))
    return strategy.meld_server


def push_or_drop_out(site, model):
    """Sites 0 to 3 each move one value, by 0.1, 1, 10 and 100."""
    if site == 4:
        raise RuntimeError("power cut")
    return [model[0] + 10.0 ** (site - 1) * (np.arange(len(model[0])) == site).astype(model[0].dtype), *model[1:]]


if __name__ == "__main__":
    from flwr.simulation import run_simulation

    server = ServerApp()

    @server.main()
    def main(grid, context):
        initial = [np.full(20_000, 30, np.float32)]
        serve(grid, context, "private_mean(2, 0.002)", initial, 5, 2, checkpoints=sys.argv[1])

    run_simulation(server, client_app(push_or_drop_out), 5, backend_config={"client_resources": {"num_cpus": 1}})
