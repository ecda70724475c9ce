"""Batched training against a plain torch loop for each client."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fedmeld as fm
from fedmeld.simulation.running import Runner
from fedmeld.simulation.setup import Setup
from fedmeld.simulation.simulation import Simulation

SIZES = (23, 7, 40, 10, 3, 22)


def sites(regression=False, shape=(6,), sizes=SIZES):
    rng = np.random.default_rng(1)
    features = [rng.standard_normal((size, *shape), np.float32) for size in sizes]
    return [(x, rng.normal(size=len(x)) if regression else np.arange(len(x)) % 3) for x in features]


def started(data, **settings):
    simulation = Simulation(Setup(data=data, test=data[2], **{"batch_size": 5} | settings))
    Runner(simulation)
    return simulation


def plain_loops(simulation, net, optimizer, loss):
    """Each client's model after a plain loop over the batches that the simulator drew for it."""
    setup, fleet = simulation.setup, simulation.clients

    def schedules(members, block):
        return {client: block.feed.schedule(row, setup) for row, client in enumerate(members)}

    model = simulation.model.vector(simulation.server.model)
    for found in fleet.in_blocks(schedules, range(len(simulation.data.names)), model, 0, (0, 4, 0)):
        for client, batches in found.items():
            if not setup.local_steps:
                assert sorted(batches[batches >= 0]) == sorted(list(simulation.data.train.of(client)) * setup.epochs)
            own = copy.deepcopy(net)
            step = optimizer(own.parameters())
            for rows in batches:
                step.zero_grad()
                inputs, targets = (torch.from_numpy(a[rows[rows >= 0]]) for a in (fleet.features, fleet.labels))
                loss(own(inputs), targets).backward()
                step.step()
            yield str(client), own.state_dict()


def assert_equals_plain_loops(simulation, net, optimizer, loss=nn.functional.cross_entropy):
    sent = {update.client: update.model for update in simulation.replies().updates}
    expected = dict(plain_loops(simulation, net, optimizer, loss))
    assert sent.keys() == expected.keys()
    frozen = {name: tensor.detach() for name, tensor in net.named_parameters() if not tensor.requires_grad}
    for client, model in sent.items():
        ours = {name: torch.as_tensor(tensor) for name, tensor in zip(model.names, model.tensors, strict=True)}
        assert frozen.keys().isdisjoint(ours)
        torch.testing.assert_close(ours | frozen, dict(expected[client]), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("regression", [False, True])
@pytest.mark.parametrize(
    ("settings", "optimizer"),
    [
        ({"epochs": 2}, lambda p: torch.optim.SGD(p, 0.05)),
        ({"epochs": 2, "batch_size": 200}, lambda p: torch.optim.SGD(p, 0.05)),
        ({"local_steps": 7, "momentum": 0.8}, lambda p: torch.optim.SGD(p, 0.05, 0.8)),
        ({"optimizer": "adam", "weight_decay": 0.01}, lambda p: torch.optim.Adam(p, 0.05, weight_decay=0.01)),
    ],
)
def test_the_built_in_network(regression, settings, optimizer):
    simulation = started(sites(regression, sizes=(*SIZES, 150)), model="mlp([8, 5])", **settings)
    net = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 5), nn.ReLU(), nn.Linear(5, 1 if regression else 3))
    net.load_state_dict({name: torch.from_numpy(array) for name, array in simulation.server.model.items()})
    loss = (lambda out, y: ((out[:, 0] - y) ** 2).mean()) if regression else nn.functional.cross_entropy
    assert_equals_plain_loops(simulation, net, optimizer, loss)


class Branching(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs if inputs.sum() > 0 else -inputs)


@pytest.mark.parametrize(
    ("factory", "shape", "batched"),
    [
        (lambda: nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)), (6,), True),
        (lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 3)), (2, 4, 4), True),
        (lambda: nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3, momentum=None)), (6,), False),
        (lambda: Branching(6, 3), (6,), False),
    ],
)
def test_any_torch_module_with_the_users_loss(factory, shape, batched):
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0]))
    simulation = started(sites(shape=shape), model=factory, loss=loss, epochs=2, momentum=0.5)
    assert simulation.model.learner().batched == batched
    assert_equals_plain_loops(simulation, simulation.model.initial, lambda p: torch.optim.SGD(p, 0.05, 0.5), loss)


class Wide(nn.Module):
    """Layers large enough for our own kernels, in each way that a module can use one."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.frozen, self.tied, self.twin, self.also_plain, self.on_constant = (
            nn.Linear(size, 97, bias=size == 90) for size in (90, *[97] * 6)
        )
        self.twin.weight, self.last = self.tied.weight, nn.Linear(97, 3)
        self.frozen.requires_grad_(False)

    def forward(self, inputs):
        hidden = self.twice(self.twice(self.first(inputs)).relu_()).mean(1)
        hidden = self.twin(self.tied(self.frozen(input=hidden) + self.on_constant(torch.ones(97))))
        return self.last(self.also_plain(hidden) + hidden @ self.also_plain.weight)


@pytest.mark.parametrize(("rows", "momentum"), [(2, 0), (2, 0.5), (30, 0), (30, 0.5)])
def test_large_linear_layers(rows, momentum):
    simulation = started(sites(shape=(rows, 90)), model=Wide, momentum=momentum, lr=0.1)
    assert simulation.model.learner().batched
    assert_equals_plain_loops(simulation, simulation.model.initial, lambda p: torch.optim.SGD(p, 0.1, momentum))


class Unusual(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(100, 100), nn.Linear(100, 100, False), nn.Linear(100, 3)
        self.middle.requires_grad_(way != "frozen_in_place")
        self.way = way

    def forward(self, inputs):
        return self.last(getattr(self, self.way)(self.first(inputs)).float())

    def offloaded(self, hidden):
        with torch.autograd.graph.save_on_cpu():
            return self.middle(hidden)

    def autocast(self, hidden):
        with torch.autocast("cpu", torch.bfloat16):
            return hidden * (self.middle(hidden.detach()).dtype == torch.bfloat16)

    def forward_mode(self, hidden):
        return torch.func.jvp(lambda x: self.middle(x).tanh(), (hidden,), (hidden,))[1]

    def frozen_in_place(self, hidden):
        return hidden.add_(self.middle(hidden))

    def checkpointed(self, hidden):
        return checkpoint(self.middle, hidden, use_reentrant=False)

    def reentrant(self, hidden):
        return checkpoint(self.middle, hidden, use_reentrant=True)

    def max_norm(self, hidden):
        self.middle.weight.data = self.middle.weight.data.renorm(2, 0, 0.5)
        return self.middle(hidden)

    def by_type(self, hidden):
        return self.middle(hidden) if type(self.middle) is nn.Linear else hidden


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("momentum", [0, 0.5])
@pytest.mark.parametrize(
    "way",
    ["offloaded", "autocast", "forward_mode", "frozen_in_place", "by_type", "checkpointed", "reentrant", "max_norm"],
)
def test_unusual_uses_of_autograd(way, momentum):
    simulation = started(sites(shape=(100,)), model=Unusual(way), momentum=momentum)
    assert simulation.model.learner().batched == (way not in ("checkpointed", "reentrant", "max_norm"))
    assert simulation.model.threaded == (way != "forward_mode")
    assert_equals_plain_loops(simulation, simulation.model.initial, lambda p: torch.optim.SGD(p, 0.05, momentum))


def test_the_users_optimiser():
    simulation = started(sites(), model=nn.Linear, optimizer=torch.optim.RMSprop)
    assert_equals_plain_loops(simulation, simulation.model.initial, torch.optim.RMSprop)


def bits(run):
    return [np.asarray(tensor).tobytes() for tensor in run.model.values()]


def test_dropout_and_lone_rows_are_repeatable_and_leave_torchs_generator_alone():
    def factory():
        return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 3))

    data, before = sites(sizes=(11, 1, 21, 11)), torch.get_rng_state()
    first, second = (fm.simulate(data, test=data[0], model=factory, rounds=2) for _ in range(2))
    assert bits(first) == bits(second)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("model", ["mlp(60)", nn.Linear])
def test_fedprox_at_zero_is_fedavg_and_threads_change_nothing(model, monkeypatch):
    settings = {"data": sites(shape=(3000,)), "model": model, "rounds": 2, "lr": 0.001}
    plain = fm.simulate(**settings)
    monkeypatch.setenv("FEDMELD_THREADS", "1")
    assert bits(plain) == bits(fm.simulate(**settings, strategy="fedprox(mu=0)"))
    assert bits(plain) != bits(fm.simulate(**settings, strategy="fedprox(mu=1)"))


def test_scaffolds_control_is_the_mean_of_all_with_sampling_dropouts_and_stragglers():
    settings = {"sample": 4, "dropouts": 0.3, "stragglers": 0.5, "momentum": 0.5, "epochs": 2}
    simulation = Simulation(Setup(data=sites(), strategy="scaffold", rounds=6, **settings))
    Runner(simulation).run()
    total = 0
    for client, state in simulation.clients.states.items():
        fm.Scaffold._settle(state, int(simulation.server.instructions(str(client)).arrays["scaffold.accepted"][0]))
        total += state["scaffold.control"]
    np.testing.assert_allclose(simulation.server.instructions("0").arrays["scaffold.c"], total / len(SIZES), atol=1e-5)


@pytest.mark.parametrize(
    ("last", "loss"),
    [
        (nn.Identity(), nn.BCEWithLogitsLoss()),
        (nn.Sigmoid(), None),
        (nn.Sigmoid(), nn.BCELoss()),
        (nn.Sigmoid(), lambda out, y: nn.functional.binary_cross_entropy(out[:, 0], y.float())),
    ],
)
def test_a_module_with_one_output_for_two_classes(last, loss):
    run = fm.simulate("breast_cancer", model=lambda: nn.Sequential(nn.Linear(30, 1), last), loss=loss, rounds=5)
    plain = fm.simulate("breast_cancer", model=lambda: nn.Linear(30, 1), rounds=5)
    assert run.final == pytest.approx(plain.final, abs=1e-3)
    assert (run.metric, run.score > 0.9) == ("balanced_accuracy", True)


class Several(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs), inputs


def test_torchs_own_loss_several_outputs_and_a_rate_beside_an_optimiser():
    plain = fm.simulate("diabetes", model=nn.Linear, rounds=2, lr=0.03)
    run = fm.simulate("diabetes", model=Several, loss=nn.MSELoss(), optimizer=torch.optim.SGD, rounds=2, lr=0.03)
    assert run.final == pytest.approx(plain.final, rel=1e-5)


@pytest.mark.filterwarnings("ignore:With .* clients a round")
def test_noise_leaves_frozen_layers_alone():
    net = nn.Sequential(
        nn.Embedding(5, 4, sparse=True), nn.Linear(4, 4).requires_grad_(False), nn.Flatten(), nn.Linear(12, 2)
    )
    data = np.random.default_rng(0).integers(5, size=(100, 3)), np.arange(100) % 2
    model = fm.simulate(data, model=net, strategy="private_mean(0.1)", rounds=2).model
    assert [torch.equal(model[name], tensor) for name, tensor in net.state_dict().items()] == [0, 1, 1, 0, 0]


def test_own_train_and_evaluate_on_plain_arrays():
    def train(model, features, labels):
        return {"w": np.linalg.lstsq(np.c_[features, np.ones(len(features))], labels)[0]}

    def evaluate(model, features, labels):
        return {"mse": np.mean((features @ model["w"][:-1] + model["w"][-1] - labels) ** 2)}

    run = fm.simulate(
        "diabetes", clients=3, model={"w": np.zeros(11)}, train=train, evaluate=evaluate, better="lower", rounds=1
    )
    assert run.metric == "mse"
    assert run.final["clients_worst"] > run.score
    assert run.score < 0.65
    with pytest.raises(fm.StrategyError, match="cannot be used with train"):
        fm.simulate("diabetes", train=train, strategy="fedprox")


def test_own_train_on_a_module_in_place():
    def train(net, features, labels):
        optimizer = torch.optim.SGD(net.parameters(), 1.0)
        for _ in range(5):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(features), labels).backward()
            optimizer.step()

    assert fm.simulate(model=nn.Linear, train=train, clients=3, rounds=4).accuracy > 0.85


def test_a_module_that_does_not_fit_says_why():
    with pytest.raises(fm.InvalidValueError, match="gives 3 outputs a row, and the labels need 10"):
        fm.simulate(model=lambda: nn.Linear(64, 3))
    with pytest.raises(fm.InvalidValueError, match="cnn needs images"):
        fm.simulate("diabetes", model="cnn")
