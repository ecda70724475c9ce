"""The server. Its strategy is one line of the run config."""

import torch
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp

from clinics import task
from fedmeld.flower.serverapp import MeldStrategy

app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config
    strategy = MeldStrategy(
        config["strategy"],
        checkpoints=task.folder(context) / "checkpoints",
        resume=config["resume"],
        min_available_nodes=config["sites"],
    )
    torch.manual_seed(0)
    strategy.start(grid, ArrayRecord(task.network(config).state_dict()), config["rounds"], config["timeout"])
