"""Client algorithms on real devices, against theory and against plain torch."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

import fedmeld as fm


def quadratic(curvature, minimum):
    return lambda model, _: curvature * (model - minimum)


def settle(strategy, problems, rounds, steps=None, start=(0.0,), **training):
    server, clients = fm.Server(np.array(start), strategy), {name: fm.Client(name) for name in problems}
    for _ in range(rounds):
        server.step(
            [
                clients[name].fit(
                    server.model, [0], bytes(server.instructions(name)), gradient=problems[name],
                    local_steps=steps[name] if steps else 100, **{"lr": 0.01} | training,
                )
                for name in server.select(problems)
            ]
        )  # fmt: skip
    return server, clients


TWO = {"a": quadratic(1, 0), "b": quadratic(3, 4)}


@pytest.mark.parametrize(("strategy", "limit"), [("mean", 2.40151), ("fedprox(mu=0)", 2.40151), ("scaffold", 3)])
def test_the_two_quadratics(strategy, limit):
    assert settle(strategy, TWO, 25)[0].model[0] == pytest.approx(limit, abs=1e-5)


def test_scaffold_counts_local_momentum():
    assert settle("scaffold", TWO, 40, {"a": 10, "b": 20}, momentum=0.9)[0].model[0] == pytest.approx(3, abs=1e-5)


def test_fednova_removes_the_pull_of_the_client_that_works_more():
    problems, steps = {"a": quadratic(1, 0), "b": quadratic(1, 4)}, {"a": 2, "b": 18}
    limits = [settle(f"{s}mean, sgd(50)", problems, 40, steps, lr=1e-3)[0].model[0] for s in ("", "fednova, ")]
    assert limits == pytest.approx([3.6, 2], abs=0.02)


def test_fednova_leaves_statistics_alone_and_a_liar_cannot_stretch_a_defence():
    def update(value, steps):
        return fm.Update({"w": [value], "bn.running_mean": [value]}, steps=steps)

    server = fm.Server(update(0.0, 1).model, "fednova")
    server.step([update(1.0, 1), update(9.0, 3)])
    assert (server.model["w"][0], server.model["bn.running_mean"][0]) == (2 * (1 + 3) / 2, 5)
    server = fm.Server(update(0.0, 1).model, "fednova, median")
    server.step([update(1.0, 1), update(1.0, 1), update(1.0, 50)])
    assert server.model["w"][0] == 1


def mean_control(server, clients):
    controls = []
    for name, client in clients.items():
        state = dict(client.state)
        assert fm.Scaffold._settle(state, int(server.instructions(name).arrays["scaffold.accepted"][0]))
        controls.append(state.get("scaffold.control", np.zeros(3)))
    return np.mean(controls, axis=0)


def test_the_servers_control_is_the_mean_of_all_under_partial_participation(rng):
    problems = {str(k): quadratic(rng.uniform(1, 3), rng.normal(size=3)) for k in range(9)}
    server, clients = settle("uniform(3), scaffold", problems, 7, dict.fromkeys(problems, 5), np.zeros(3))
    for name in server.select(problems):  # a reply that never arrives must not count on the client either
        clients[name].fit(server.model, [0], server.instructions(name), gradient=problems[name])
    np.testing.assert_allclose(server.instructions("0").arrays["scaffold.c"], mean_control(server, clients))


def test_scaffold_recovers_when_a_client_loses_its_state(caplog):
    server, clients = settle("scaffold", TWO, 5)
    clients["b"] = fm.Client("b")
    for _ in range(25):
        fit = {"batches": [0], "local_steps": 100, "lr": 0.01}
        server.step(
            [clients[k].fit(server.model, instructions=server.instructions(k), gradient=TWO[k], **fit) for k in TWO]
        )
    assert server.model[0] == pytest.approx(3, abs=1e-5)
    assert caplog.text.count("restarts its controls") == 1


def test_a_strategy_that_needs_the_clients_help_says_so():
    with pytest.raises(fm.RoundError, match="scaffold needs its local steps"):
        fm.Server([0.0], "scaffold").step([[1.0], [2.0]])
    with pytest.raises(fm.StrategyError, match=r"server\.instructions"):
        fm.Client().fit(np.zeros(1), [0], "scaffold", gradient=TWO["a"])
    with pytest.raises(fm.StrategyError, match="must be SGD"):
        settle("fednova", TWO, 1, optimizer="adam")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scaffold, median", "unguarded"),
        ("scaffold, clip(1), mean", "unguarded"),
        ("scaffold, private_mean(1)", "unguarded"),
        ("scaffold, quality({'a': 2})", "weigh equally"),
        ("fednova, private_mean(1)", "without noise"),
        ("fednova, scaffold", "how far"),
        ("client_momentum, scaffold", "how far"),
        ("fedprox, fedprox(1)", "only once"),
        ("median, fedprox", "must come before"),
    ],
)
def test_invalid_mixes(text, message):
    with pytest.raises(fm.StrategyError, match=message):
        fm.Strategy(text)


def network(norm=True):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6) if norm else nn.Identity(), nn.Tanh(), nn.Linear(6, 3))


def batches(seed=0, sizes=(5, 5, 3)):
    generator = torch.Generator().manual_seed(seed)
    return [(torch.randn(n, 4, generator=generator), torch.randint(3, (n,), generator=generator)) for n in sizes]


def plain_loop(net, optimizer, data, penalty=lambda: 0, closure=False):
    for inputs, targets in data:

        def backward(inputs=inputs, targets=targets):
            optimizer.zero_grad()
            (nn.functional.cross_entropy(net(inputs), targets) + penalty()).backward()

        optimizer.step(backward) if closure else (backward(), optimizer.step())


def assert_same(model, net):
    assert list(model) == list(net.state_dict())
    for name, tensor in net.state_dict().items():
        torch.testing.assert_close(torch.as_tensor(model[name]), tensor, atol=2e-6, rtol=1e-5)


@pytest.mark.parametrize(
    ("training", "optimizer"),
    [
        ({"momentum": 0.9, "weight_decay": 0.1}, lambda p: torch.optim.SGD(p, 0.05, 0.9, weight_decay=0.1)),
        ({"optimizer": "adam", "weight_decay": 0.1}, lambda p: torch.optim.Adam(p, 0.05, weight_decay=0.1)),
        ({"optimizer": lambda p: torch.optim.Adadelta(p)}, lambda p: torch.optim.Adadelta(p)),
    ],
)
def test_fit_equals_a_plain_loop_with_the_squared_penalty(training, optimizer):
    ours, plain = network(), network()
    for net in (ours, plain):
        net[3].bias.requires_grad_(False)
    anchors = [p.detach().clone() for p in plain.parameters()]
    update = fm.Client().fit(ours, batches(), "fedprox(mu=0.7)", epochs=2, **training)

    def penalty():
        return 0.35 * sum(((p - x) ** 2).sum() for p, x in zip(plain.parameters(), anchors, strict=True))

    plain_loop(plain, optimizer(plain.parameters()), batches() * 2, penalty)
    assert update.unchanged == ("3.bias",)
    assert_same(update.model | {"3.bias": ours[3].bias.detach()}, plain)
    assert_same(ours.state_dict(), plain)
    assert update.weight == 13


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("strategy", ["scaffold", "fedprox(0.5), personal(1)", "client_momentum", "fednova"])
def test_an_own_loop_equals_fit(strategy, closure):
    servers = [fm.Server(network(), strategy) for _ in range(2)]
    clients = [[fm.Client(name) for name in "ab"] for _ in servers]

    def own(client, net, data, told):
        optimizer = torch.optim.SGD(net.parameters(), 0.05, momentum=0.5)
        with client.correcting(net, optimizer, told, weight=13) as reply:
            plain_loop(net, optimizer, data, closure=closure)
        return reply.update

    def fit(client, net, data, told):
        return client.fit(net, data, told, momentum=0.5)

    for server, group, train in zip(servers, clients, (own, fit), strict=True):
        for _ in range(3):
            net, updates = network(), []
            for seed, client in enumerate(group):
                net.load_state_dict(server.model)
                updates.append(train(client, net, batches(seed), server.instructions(client.name)))
            server.step(updates)
    torch.testing.assert_close(servers[0].model, servers[1].model)


def test_a_schedule_and_nesterov_are_counted():
    net = nn.Linear(1, 1, bias=False)
    start, optimizer = net.weight.item(), torch.optim.SGD(net.parameters(), 0.1, momentum=0.8, nesterov=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    with fm.Client().correcting(net, optimizer, "fednova", weight=1) as reply:
        for _ in range(6):
            net.weight.grad = torch.ones(1, 1)
            optimizer.step()
            schedule.step()
    assert reply.update.steps * reply.update.lr == pytest.approx(start - net.weight.item(), rel=1e-5)


@pytest.mark.parametrize("hessian_free", [False, True])
def test_per_fedavg_follows_autograds_meta_gradient(hessian_free):
    net = network(norm=False).double()
    inputs, targets = batches()[0]
    inputs, start = inputs.double(), {name: p.detach().clone().requires_grad_() for name, p in net.named_parameters()}

    def loss(weights):
        return nn.functional.cross_entropy(torch.func.functional_call(net, weights, inputs), targets)

    inner = torch.autograd.grad(loss(start), list(start.values()), create_graph=hessian_free)
    adapted = {name: w - 0.3 * g for (name, w), g in zip(start.items(), inner, strict=True)}
    meta = torch.autograd.grad(loss(adapted), list(start.values()))
    update = fm.Client().fit(net, [(inputs, targets)], fm.PerFedAvg(0.3, hessian_free), lr=1)
    for (name, w), expected in zip(start.items(), meta, strict=True):
        np.testing.assert_allclose(w.detach().numpy() - update.model[name], expected, atol=1e-8)


def test_the_finite_difference_sees_one_dropout_mask():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 20), nn.Dropout(0.5), nn.Linear(20, 3))
    before = net[0].weight.detach().clone()
    fm.Client().fit(net, batches(), fm.PerFedAvg(0.1, hessian_free=True), local_steps=1, lr=1)
    assert 0 < (net[0].weight - before).norm() < 3


@pytest.mark.parametrize(
    ("layers", "local"),
    [
        (1, {"3.weight", "3.bias"}),
        (["3"], {"3.weight", "3.bias"}),
        ([0, "*.running_var"], {"0.weight", "1.running_var"}),
        ("norm", {"1.weight", "1.bias", "1.running_mean", "1.running_var", "1.num_batches_tracked"}),
    ],
)
def test_personal_tensors_stay_on_the_client(layers, local, tmp_path):
    net, client = network(), fm.Client("a")
    server = fm.Server(net, fm.Personal(layers), checkpoints=tmp_path / "run")
    first = server.model
    update = client.fit(net, batches(), server.instructions("a"))
    assert set(first) - set(update.model) == local
    assert server.step([update, fm.Update(copy.deepcopy(net), client="plain")]).accepted == ["a", "plain"]
    server = fm.Server.load(tmp_path / "run")
    assert {name for name in first if torch.equal(first[name], server.model[name])} - {"0.bias"} == local

    client.save(tmp_path / "a.safetensors")
    fresh = network()
    fresh.load_state_dict(server.model)
    fm.Client.load(tmp_path / "a.safetensors").personalise(fresh, instructions=server.instructions("a"))
    assert_same(fresh.state_dict(), net)


def test_an_unnamed_server_pairs_by_place():
    net = network()
    arrays = [tensor.numpy().copy() for tensor in net.state_dict().values()]
    server = fm.Server(arrays, "personal('norm')")
    update = fm.Client().fit(net, batches(), server.instructions("0"))
    assert (len(update.model), server.step([update]).accepted) == (4, ["0"])
    np.testing.assert_array_equal(server.model[-1], net[3].bias.detach())
    with pytest.raises(fm.StrategyError, match="do not show its layers"):
        fm.Server(arrays, "personal(2)")


def test_ditto_settles_between_its_own_minimum_and_the_global_model():
    server, clients = settle("ditto(lam=2)", TWO, 25)
    own = clients["b"].personalise(server.model, instructions="ditto(lam=2)")
    assert own[0] == pytest.approx((3 * 4 + 2 * 2.40151) / (3 + 2), abs=1e-4)


def test_client_momentum_lasts_across_rounds():
    server, _ = settle("client_momentum(0.5)", {"a": lambda model, _: np.ones(1)}, 2, {"a": 1}, lr=1)
    assert server.model[0] == -(0.5 + 0.75)


def test_tied_weights_and_a_last_batch_of_one_row():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4))
    net[3].weight = net[0].weight
    plain = copy.deepcopy(net)
    update = fm.Client().fit(net, batches(sizes=(5, 1)))
    optimizer = torch.optim.SGD(plain.parameters(), 0.05)
    plain_loop(plain, optimizer, batches(sizes=(5, 1))[:1])
    plain_loop(plain.eval(), optimizer, batches(sizes=(5, 1))[1:])
    assert_same(update.model, plain)
    assert net[1].training


def test_damaged_instructions_and_foreign_state_are_refused():
    with pytest.raises(fm.InvalidValueError, match="damaged"):
        fm.Instructions.from_bytes(b"junk")
    with pytest.raises(fm.StrategyError, match="another model"):
        fm.Client(state={"personal": np.zeros(2)}).fit(network(), batches(), "personal(1)")


def test_a_loaders_inputs_reach_the_module_whole():
    class Recurrent(nn.LSTM):
        def forward(self, inputs):
            assert inputs["sequence"].shape == (50, 8, 3)
            return super().forward(inputs["sequence"])[0][-1]

    assert fm.Client().fit(Recurrent(3, 2), [({"sequence": torch.randn(50, 8, 3)}, torch.arange(8) % 2)]).weight == 8


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, inputs):
            return checkpoint_sequential(list(self)[1:], 2, self[0](inputs), use_reentrant=reentrant)

    torch.manual_seed(0)
    layers = [nn.Linear(4, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 2)]
    batches = [(torch.randn(6, 4), torch.arange(6) % 2) for _ in range(5)]
    plain, checkpointed = (
        fm.Client().fit(kind(*copy.deepcopy(layers)), batches, lr=0.5).model for kind in (nn.Sequential, Checkpointed)
    )
    torch.testing.assert_close(dict(checkpointed), dict(plain))
