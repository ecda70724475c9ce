"""The set-up of benchmarks/simulation.py in Flower and in pfl. Run it only through `run_isolated`."""

import json
import os
import sys
import time
from functools import cache

import torch

from benchmarks.simulation import BATCH, CLIENTS, CORES, LR, ROUNDS, network
from fedmeld.data.bundled import FashionMnist

TRAINING_ROWS = 60_000


@cache
def rows():
    """Held in memory by each process, and sliced into batches without a DataLoader: the peers' quickest way."""
    source = FashionMnist().load(None)
    return torch.from_numpy(source.features).reshape(-1, 1, 28, 28), torch.from_numpy(source.labels)


def shard(client):
    own = client * (TRAINING_ROWS // CLIENTS) + torch.randperm(TRAINING_ROWS // CLIENTS)
    return [tensor[own] for tensor in rows()]


def train(kind, message, context):
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

    torch.set_num_threads(1)
    net, (inputs, targets) = network(kind), shard(context.node_config["partition-id"])
    net.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(net.parameters(), LR)
    for batch, labels in zip(inputs.split(BATCH), targets.split(BATCH), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(batch), labels).backward()
        optimizer.step()
    content = {"arrays": ArrayRecord(net.state_dict()), "metrics": MetricRecord({"num-examples": len(targets)})}
    return Message(RecordDict(content), reply_to=message)


def flower(kind, net, times):
    from flwr.app import ArrayRecord
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    from benchmarks import simulation_peers  # by its real name, so that Ray's workers keep their data

    client, server = ClientApp(), ServerApp()
    client.train()(lambda message, context: simulation_peers.train(kind, message, context))

    @server.main()
    def rounds(grid, context):
        def note_time(round, arrays):
            times.extend([time.perf_counter()] * bool(round))

        strategy = FedAvg(fraction_evaluate=0, min_available_nodes=CLIENTS, min_train_nodes=CLIENTS)
        result = strategy.start(grid, ArrayRecord(net.state_dict()), ROUNDS[kind], evaluate_fn=note_time)
        net.load_state_dict(result.arrays.to_torch_state_dict())

    config = {"client_resources": {"num_cpus": 1, "num_gpus": 0}, "init_args": {"num_cpus": CORES}}
    run_simulation(server, client, CLIENTS, backend_config=config)


def pfl(kind, net, times):
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data import FederatedDataset, get_user_sampler
    from pfl.data.dataset import Dataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    class Timer(TrainingProcessCallback):
        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            times.append(time.perf_counter())
            return False, Metrics()

    net.loss = lambda inputs, targets: torch.nn.functional.cross_entropy(net(inputs), targets)
    net.metrics = lambda inputs, targets: {"rows": len(targets)}
    data = FederatedDataset(lambda user: Dataset(shard(user)), get_user_sampler("minimize_reuse", list(range(CLIENTS))))
    FederatedAveraging().run(
        NNAlgorithmParams(ROUNDS[kind], evaluation_frequency=1000, train_cohort_size=CLIENTS, val_cohort_size=0),
        SimulatedBackend(training_data=data, val_data=None),
        PyTorchModel(net, torch.optim.SGD, torch.optim.SGD(net.parameters(), 1.0)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=LR, local_batch_size=BATCH),
        NNEvalHyperParams(local_batch_size=None),
        [Timer()],
        send_metrics_to_platform=False,
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    name, kind = sys.argv[1:]
    net, times = network(kind), []
    {"flower": flower, "pfl": pfl}[name](kind, net, times)
    inputs, targets = (tensor[TRAINING_ROWS:] for tensor in rows())
    if os.environ.get("RANK", "0") == "0":
        print("\n" + json.dumps({"times": times, "accuracy": (net(inputs).argmax(1) == targets).float().mean().item()}))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
