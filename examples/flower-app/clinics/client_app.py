"""The client. `Site` runs whatever the server's strategy asks of it."""

import torch
from flwr.clientapp import ClientApp

from clinics import task
from fedmeld.flower.client import Site

app = ClientApp()


def site_of(message, context):
    name = context.node_config.get("name", task.data_folder(context).name)
    return Site(context, message, name=name, folder=task.folder(context) / "state")


@app.train()
def train(message, context):
    site, config = site_of(message, context), context.run_config
    return site.reply(site.fit(task.network(config), task.batches(context), lr=config["lr"]))


@app.evaluate()
def evaluate(message, context):
    site, config = site_of(message, context), context.run_config
    network = site.personalise(task.network(config), task.batches(context), lr=config["lr"])
    features, labels = task.rows(context, "test")
    with torch.no_grad():
        outputs = network.eval()(features)
    loss = torch.nn.functional.cross_entropy(outputs, labels)
    return site.evaluation(loss, len(labels), accuracy=(outputs.argmax(1) == labels).float().mean())
