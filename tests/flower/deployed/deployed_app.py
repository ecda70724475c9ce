"""SCAFFOLD on three quadratics, through the classic interface. The site called "broken" sends NaN."""

import os
import time
from pathlib import Path

import numpy as np
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.serverapp import ServerApp

from fedmeld.flower.client import Site
from fedmeld.flower.server import MeldStrategy

ROUNDS, INITIAL = 4, [np.zeros(3)]
QUADRATICS = {"oslo": (1.0, 0.0), "lima": (3.0, 4.0), "broken": (1.0, np.nan)}


def training(name):
    curvature, minimum = QUADRATICS[name]
    return {"gradient": lambda model, _: [curvature * (model[0] - minimum)], "local_steps": 10, "lr": 0.05}


class Quadratic(NumPyClient):
    def __init__(self, context):
        self.node = context

    def fit(self, parameters, config):
        site = Site(self.node, parameters, config, folder=Path(self.node.run_config["folder"], "state"))
        return site.reply(site.fit(site.model, [0], **training(site.name)), told_round=config["round"])


def components(context):
    folder = Path(context.run_config["folder"])

    def configure(round):
        if round == context.run_config["stall"]:  # the test kills this process
            (folder / "pid").write_text(f"{os.getpid()}\n")
            time.sleep(600)
        return {"round": round}

    strategy = MeldStrategy(
        "scaffold",
        checkpoints=folder / "checkpoints",
        resume=True,
        initial_parameters=ndarrays_to_parameters(INITIAL),
        on_fit_config_fn=configure,
        min_available_clients=3,
        fraction_evaluate=0.0,
    )
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=ROUNDS))


server = ServerApp(server_fn=components)
client = ClientApp(client_fn=lambda context: Quadratic(context).to_client())
