"""Frozen and tied tensors, and wrapped modules, on a client."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import fedmeld as fm


class Masked(nn.Sequential):
    """A frozen layer, a tied pair, a layer that is used twice, and a mask."""

    def __init__(self, frozen=True, tied=True):
        torch.manual_seed(0)
        twice = nn.Linear(4, 4)
        super().__init__(nn.Linear(4, 4), nn.Linear(4, 4), twice, nn.Tanh(), twice, nn.Linear(4, 4))
        self[0].requires_grad_(not frozen)
        self[5].weight = self[1].weight if tied else nn.Parameter(self[1].weight.detach().clone())
        self.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf]))

    def forward(self, inputs):
        return super().forward(inputs) + self.mask


def batches(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [(torch.randn(5, 4, generator=generator), torch.randint(3, (5,), generator=generator)) for _ in range(3)]


def plain_loop(net, optimizer, data):
    for inputs, targets in data:
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(inputs), targets).backward()
        optimizer.step()


def fit(client, net, data, told):
    return client.fit(net, data, told)


def own_loop(client, net, data, told):
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    with client.correcting(net, optimizer, told, weight=15) as reply:
        plain_loop(net, optimizer, data)
    return reply.update


def federated(server, train, make, rounds=2):
    clients = [fm.Client(name) for name in "ab"]
    for _ in range(rounds):
        updates = []
        for seed, client in enumerate(clients):
            net, model = make(), server.model
            net.load_state_dict(model if isinstance(model, dict) else dict(zip(net.state_dict(), model, strict=True)))
            updates.append(train(client, net, batches(seed), bytes(server.instructions(client.name))))
        assert server.step(map(bytes, updates)).accepted == ["a", "b"]
    return updates[0]


@pytest.mark.parametrize("train", [fit, own_loop])
@pytest.mark.parametrize("strategy", ["mean", "fedprox(1)", "scaffold", "client_momentum"])
def test_whoever_freezes_a_tensor_it_is_neither_trained_nor_sent(train, strategy):
    def copies():
        return [tensor.clone() for tensor in Masked().state_dict().values()]

    both, by_server, by_client = (fm.Server(model, strategy) for model in (Masked(), Masked(), copies()))
    update = federated(both, train, Masked)
    assert {"0.weight", "0.bias", "mask"}.isdisjoint(update.model)
    assert update.model["1.weight"] is update.model["5.weight"]
    assert (update.unchanged, update.round) == ((), 1)
    torch.testing.assert_close(both.model["0.weight"], Masked()[0].weight, atol=0, rtol=0)

    federated(by_server, train, lambda: Masked(frozen=False))
    torch.testing.assert_close(by_server.model, both.model)

    update = federated(by_client, train, Masked)
    assert (len(update.model), update.unchanged) == (len(copies()) - 3, ("1", "2"))
    torch.testing.assert_close(by_client.model, list(both.model.values()))


def test_fit_equals_a_plain_loop_and_ties_what_the_server_ties():
    server, plain = fm.Server(Masked()), Masked()
    plain_loop(plain, torch.optim.SGD(plain.parameters(), 0.05), batches())
    for net in (Masked(), Masked(tied=False)):
        fm.Client().fit(net, batches(), server.instructions("a"))
        torch.testing.assert_close(net.state_dict(), plain.state_dict())
    with pytest.raises(fm.InvalidValueError, match="Tie them"):
        own_loop(fm.Client(), Masked(tied=False), batches(), server.instructions("a"))


def test_an_own_loop_may_thaw_its_own_tensors_but_not_move_the_servers():
    net = Masked()
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    with fm.Client().correcting(net, optimizer, "fedprox", weight=1) as reply:
        net[0].bias.requires_grad_()
        plain_loop(net, optimizer, batches())
    assert reply.update.unchanged == ("mask", "0.weight")

    def also_another_optimiser():
        with fm.Client().correcting(net, optimizer, fm.Server(Masked()).instructions("a"), weight=1):
            plain_loop(net, torch.optim.SGD(net.parameters(), 0.05), batches())

    with pytest.raises(fm.InvalidValueError, match="holds frozen"):
        also_another_optimiser()


def test_a_gradient_function_may_leave_out_frozen_tensors_and_split_a_tied_one():
    shared = np.array([1.0, 2.0])
    server = fm.Server({"base": np.ones(2), "in": shared, "out": shared}, frozen=["base"])
    for first, second in ((1, 2), (3, 3)):
        gradient = {"in": np.full(2, first), "out": np.full(2, second)}
        update = fm.Client().fit(server.model, [0], server.instructions("a"), gradient=lambda *_, g=gradient: g, lr=1)
        assert {name: tensor.tolist() for name, tensor in update.model.items()} == {"in": [-2, -1], "out": [-2, -1]}


def test_state_follows_its_tensors_when_more_are_frozen():
    client, net = fm.Client(), Masked(frozen=False)
    client.fit(net, batches(), "ditto")
    own = client.personalise(Masked(frozen=False), instructions="ditto").state_dict()
    later = client.personalise(Masked(), instructions="ditto").state_dict()
    torch.testing.assert_close(later, own | {key: Masked().state_dict()[key] for key in ("0.weight", "0.bias")})


@pytest.mark.parametrize("told", ["ditto", fm.Server(Masked(), "ditto").instructions("a")])
def test_the_first_releases_state_is_read_by_name(told):
    """Its vectors held the parameters under all their names, and then the buffers."""
    net, expected = Masked(), Masked()
    for tensor in expected[1].weight, expected[2].bias, expected[5].bias:
        nn.init.normal_(tensor)
    tensors = [*dict(expected.named_parameters(remove_duplicate=False)).values(), expected.mask]
    client = fm.Client(state={"ditto": nn.utils.parameters_to_vector(tensors).detach().numpy()})
    torch.testing.assert_close(client.personalise(net, instructions=told).state_dict(), expected.state_dict())


class Counting(nn.Linear):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs)

    def get_extra_state(self):
        return self.wrap(self.calls)

    def set_extra_state(self, state):
        self.calls = state["calls"] if isinstance(state, dict) else int(state)


@pytest.mark.parametrize("wrap", [torch.tensor, lambda calls: {"calls": calls}])
def test_extra_state(wrap):
    net = Counting(4, 3)
    net.wrap = wrap
    server = fm.Server(net)
    server.step([fm.Client().fit(net, batches(), server.instructions("0"))])
    assert net.calls == 3
    torch.testing.assert_close(server.model["weight"], net.weight)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["opacus", "compile", "parallel"])
def test_wrappers_change_nothing(wrapper):
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))
    told = fm.Server(net, "fedprox(1)").instructions("a")
    expected = fm.Client().fit(copy.deepcopy(net), batches(), told).model
    wrap = {"compile": torch.compile, "parallel": nn.DataParallel}.get(wrapper)
    wrapped = (wrap or pytest.importorskip("opacus").GradSampleModule)(net)
    torch.testing.assert_close(fm.Client().fit(wrapped, batches(), told).model, expected)


@pytest.mark.parametrize("strategy", ["fedprox(1)", "scaffold", "ditto, median"])
def test_a_simulation_keeps_ties_and_frozen_tensors_under_attack(strategy):
    features, labels = (torch.cat(part).numpy() for part in zip(*batches(), *batches(1), strict=True))
    run = fm.simulate((features, labels), model=Masked(), strategy=strategy, attack="ipm(0.1)", clients=3, rounds=2)
    assert [len(record["accepted"]) for record in run.history] == [3, 3]
    assert torch.equal(run.model["0.weight"], Masked()[0].weight)
    assert not torch.equal(run.model["5.weight"], Masked()[5].weight)
