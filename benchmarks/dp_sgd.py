"""Record-level privacy: rows a second beside Opacus, and accuracy on Fashion-MNIST.

`python -m benchmarks dp_sgd` times it. `python -m benchmarks.dp_sgd published` and `… sites` train, for minutes each.
"""

import sys
import time
import warnings
from functools import partial

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedmeld as fm
from benchmarks.harness import Table
from fedmeld.data.bundled import FashionMnist
from fedmeld.simulation.setup import Setup
from fedmeld.simulation.simulation import Simulation

IN_BENCH = True


def cnn():
    """Tramèr and Boneh's, 2021."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 8, 2, 2), nn.Tanh(), nn.MaxPool2d(2, 1), nn.Conv2d(16, 32, 4, 2), nn.Tanh(),
        nn.MaxPool2d(2, 1), nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10),
    )  # fmt: skip


def mlp():
    return nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))


def fashion():
    """The training and test sets, with pixels in [0, 1]."""
    source = FashionMnist().load(None)
    images, labels = torch.from_numpy(source.features).view(-1, *source.image), torch.from_numpy(source.labels)
    return TensorDataset(images[:60_000], labels[:60_000]), TensorDataset(images[60_000:], labels[60_000:])


def opacus_epoch(make, rows, batch, mode):
    """Opacus's own sampler draws the rows, and they are gathered in one call: its loader would halve its speed."""
    from opacus import PrivacyEngine
    from opacus.utils.uniform_sampler import UniformWithReplacementSampler

    net, criterion = make(), nn.CrossEntropyLoss()
    net, optimizer, *rest = PrivacyEngine().make_private(
        module=net, optimizer=torch.optim.SGD(net.parameters(), 0.1), data_loader=DataLoader(rows, batch),
        criterion=criterion, noise_multiplier=1, max_grad_norm=1, grad_sample_mode=mode,
    )  # fmt: skip
    criterion = rest[0] if mode == "ghost" else criterion

    def epoch():
        for drawn in UniformWithReplacementSampler(num_samples=len(rows), sample_rate=batch / len(rows)):
            inputs, targets = rows[torch.tensor(drawn)]
            optimizer.zero_grad()
            criterion(net(inputs), targets).backward()
            optimizer.step()

    return epoch


def fit_epoch(make, rows, batch):
    return partial(fm.Client().fit, make(), DataLoader(rows, batch), "dp_sgd(clip=1, noise_multiplier=1)", lr=0.1)


def built_in_epoch(rows, batch):
    """A whole round of the simulator with one site, which holds these rows."""
    data = tuple(tensor.numpy() for tensor in rows.tensors)
    setup = Setup(data=[data], test=data, model="mlp", strategy="dp_sgd(clip=1, noise_multiplier=1)", batch_size=batch)
    simulation = Simulation(setup)
    server = simulation.server = simulation.new_server()
    assert len(simulation.data.train.rows) == len(rows)
    return lambda: server.step(simulation.replies().updates)


def speeds(ours, theirs, rows, clock, turns=3):
    """Rows a second in each one's best epoch. They take turns, and Opacus's far slower modes drop out."""
    best = dict.fromkeys(ours | theirs, np.inf)
    for _ in range(turns):
        for name, epoch in (ours | theirs).items():
            began = clock()
            epoch()
            best[name] = min(best[name], clock() - began)
        theirs = {name: epoch for name, epoch in theirs.items() if best[name] < 2 * min(map(best.get, theirs))}
    return {name: rows / seconds for name, seconds in best.items()}


def main(clock=time.perf_counter):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # the simulator gives each site one thread
    threadpool_limits(1)
    images, labels = fashion()[0].tensors
    table = Table(
        "DP-SGD, rows a second on one thread", "model", "batch", "fedmeld", "Opacus", "its fastest mode", "ratio"
    )
    for make, count, batches in ((mlp, 8192, (64, 256, 2048)), (cnn, 4096, (256, 2048))):
        rows = TensorDataset(images[:count].flatten(1) if make is mlp else images[:count], labels[:count])
        for batch in batches:
            ours = {f"{make.__name__.upper()}, a torch module": fit_epoch(make, rows, batch)}
            ours |= {"MLP, built in": built_in_epoch(rows, batch)} if make is mlp else {}
            # Forming a gradient for each row of the MLP takes many times as long as ghost clipping.
            modes = ("ghost",) if make is mlp and batch > 64 else ("hooks", "ew", "functorch", "ghost")
            found = speeds(ours, {mode: opacus_epoch(make, rows, batch, mode) for mode in modes}, count, clock)
            fastest = max(modes, key=found.get)
            for name in ours:
                ratio, target = found[name] / found[fastest], 3 if "built in" in name else 1
                cells = name, batch, f"{found[name]:,.0f}", f"{found[fastest]:,.0f}", fastest, f"{ratio:.1f}×"
                table.row(*cells, target=f"≥ {target}×", passed=ratio >= target)


def published():
    import dp_accounting

    torch.manual_seed(0)
    (train, test), net, client = fashion(), cnn(), fm.Client()
    client.fit(net, DataLoader(train, 2048), "dp_sgd(clip=0.1, noise_multiplier=2.15)", epochs=40, lr=4, momentum=0.9)
    with torch.no_grad():
        accuracy = sum(int((net(x).argmax(1) == y).sum()) for x, y in DataLoader(test, 500)) / len(test)
    step = dp_accounting.PoissonSampledDpEvent(2048 / 60_000, dp_accounting.GaussianDpEvent(2.15))
    ours, theirs = client.epsilon(1e-5), dp_accounting.pld.PLDAccountant().compose(step, 1172).get_epsilon(1e-5)
    table = Table("Tramèr and Boneh's Fashion-MNIST", "figure", "fedmeld")
    table.row("accuracy", f"{accuracy:.2%}", target="86.0% ± 1", passed=abs(accuracy - 0.86) <= 0.01)
    table.row("ε at δ = 1e-5", f"{ours:.4f}", target=f"{theirs:.4f} ± 1%", passed=abs(ours / theirs - 1) <= 0.01)


def sites():
    warnings.simplefilter("ignore", fm.FedmeldWarning)
    table = Table("Fashion-MNIST at five sites, 20 rounds", "strategy", "accuracy", "ε at δ = 1e-5")
    for strategy, training in {
        "dp_sgd(clip=0.1, epsilon=3), mean": {"batch_size": 512, "lr": 2},
        "dp_sgd(clip=0.1, epsilon=3), median": {"batch_size": 512, "lr": 2},
        **{f"private_mean(clip={c}, epsilon=3, rounds=20)": {"batch_size": 128, "lr": 0.02} for c in (0.01, 0.1, 1)},
        "mean": {"batch_size": 128, "lr": 0.02},
    }.items():
        settings = {"model": "mlp", "clients": 5, "partition": "iid", "rounds": 20, "momentum": 0.9, "progress": False}
        run = fm.simulate("fashion-mnist", strategy=strategy, **settings | training)
        spent = run.final.get("would_be_record_epsilon", run.final.get("would_be_site_epsilon", run.server.epsilon()))
        table.row(f"`{strategy}`", f"{run.accuracy:.1%}", f"{spent:.3g}")


if __name__ == "__main__":
    {"published": published, "sites": sites, "cpu": partial(main, time.process_time)}[sys.argv[1]]()
