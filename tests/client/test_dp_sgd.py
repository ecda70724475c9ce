"""Record-level privacy: the gradients against a plain loop and Opacus, and the noise, the draw and the charge."""

import copy
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

import fedmeld as fm
from fedmeld.client import ledger
from fedmeld.client.torch_clipper import TorchClipper

dp_accounting = pytest.importorskip("dp_accounting")

NOISY = "dp_sgd(clip=1, noise_multiplier=8)"


def vector(model):
    return np.concatenate([np.asarray(tensor, np.float64).ravel() for tensor in model.values()])


def rows(count=12, shape=(4,), seed=0):
    generator = torch.Generator().manual_seed(seed)
    return 2 * torch.randn(count, *shape, generator=generator), torch.randint(3, (count,), generator=generator)


def by_a_plain_loop(net, inputs, targets, clip, loss=functional.cross_entropy):
    """The model after one step at a rate of one, with no noise. About half of the rows are clipped unless told."""
    net, gradients = copy.deepcopy(net), []
    trained = [p for p in net.parameters() if p.requires_grad]
    for x, y in zip(inputs, targets, strict=True):
        found = torch.autograd.grad(loss(net(x[None]), y[None]).sum(), trained, materialize_grads=True)
        gradients.append(nn.utils.parameters_to_vector([g.to_dense().contiguous() for g in found]))
    clip = clip or float(torch.stack(gradients).norm(dim=1).median())
    mean = sum(g * min(1, clip / float(g.norm())) for g in gradients) / len(inputs)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(trained) - mean, trained)
    return net.state_dict(), clip


class Custom(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.run, self.parts = forward, nn.ModuleDict(parts)

    def forward(self, inputs):
        return self.run(inputs, **self.parts)


def tied():
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    net[2].weight = net[0].weight
    return net


def partly_frozen():
    net = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5).eval(), nn.Linear(5, 4), nn.Linear(4, 3))
    net[0].weight.requires_grad_(False)
    net[2].bias.requires_grad_(False)
    return net


def convolutions():
    return nn.Sequential(
        nn.Conv2d(2, 4, (3, 2), (2, 1), (1, 2), (1, 2)), nn.ReLU(inplace=True), nn.MaxPool2d(2, 1), nn.GroupNorm(2, 4),
        nn.Conv2d(4, 4, 2, groups=2), nn.Conv2d(4, 3, 1, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten(),
    )  # fmt: skip


MODULES = {
    "dense": (lambda: nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), nn.LayerNorm(6), nn.Linear(6, 3)), (4,)),
    "tied": (tied, (4,)),
    "partly frozen": (partly_frozen, (4,)),
    "convolutions": (convolutions, (2, 7, 6)),
    "a view": (lambda: Custom(lambda x, c: c(x).view(len(x), -1), c=nn.Conv2d(2, 3, 3)), (2, 4, 4)),
    "frames": (lambda: Custom(lambda x, c: c(x[0]).mean((0, 2, 3))[None], c=nn.Conv2d(2, 3, 3)), (3, 2, 4, 4)),
    "sequences": (lambda: Custom(lambda x, a: a(x).relu_().mean(1), a=nn.Linear(4, 3)), (5, 4)),
    "a weight used bare": (lambda: Custom(lambda x, a, b: a(x) * a.weight.sum(1), a=nn.Linear(4, 3), b=tied()), (4,)),
    "rows that mix": (lambda: Custom(lambda x, a: a(x) + a(x).mean(0), a=nn.Linear(4, 3)), (4,)),
    "embedding": (lambda: Custom(lambda x, e: e(x.long() % 5).mean(1), e=nn.Embedding(5, 3)), (4,)),
    "a branch on values": (lambda: Custom(lambda x, a: a(x) if x.sum() > 0 else -a(x), a=nn.Linear(4, 3)), (4,)),
    "recurrent": (lambda: Custom(lambda x, r: r(x)[0][:, -1], r=nn.GRU(4, 3, batch_first=True)), (5, 4)),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("kind", MODULES)
def test_rows_are_clipped_as_in_a_plain_loop(kind, monkeypatch):
    torch.manual_seed(0)
    net, data, alone = MODULES[kind][0](), rows(shape=MODULES[kind][1]), []
    expected, clip = by_a_plain_loop(net, *data, None)
    gradient = TorchClipper.gradient
    monkeypatch.setattr(TorchClipper, "gradient", lambda *given: alone.append(1) or gradient(*given))
    monkeypatch.setattr("fedmeld.client.torch_clipper._VALUES_AT_ONCE", {"cpu": 500, "other": 0})
    update = fm.Client().fit(net, [data], fm.DPSGD(clip, 0), lr=1)
    torch.testing.assert_close(net.state_dict(), expected, atol=1e-5, rtol=1e-4)
    assert (update.weight, update.metrics) == (12, None)
    assert len(alone) == 1 or kind in ("a branch on values", "recurrent"), "the quick way was not taken"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_steps_equal_opacus():
    opacus = pytest.importorskip("opacus")
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3))
    theirs, (inputs, targets) = opacus.GradSampleModule(copy.deepcopy(ours)), rows(shape=(2, 4, 4))
    optimizer = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(theirs.parameters(), 0.3, 0.9), noise_multiplier=0, max_grad_norm=3, expected_batch_size=12
    )
    client = fm.Client()
    with client.correcting(theirs, optimizer, "fedprox(1)", weight=12) as reply:
        for _ in range(3):
            optimizer.zero_grad()
            functional.cross_entropy(theirs(inputs), targets).backward()
            optimizer.step()
    update = fm.Client().fit(ours, [(inputs, targets)], "dp_sgd(3, 0), fedprox(1)", epochs=3, lr=0.3, momentum=0.9)
    np.testing.assert_allclose(vector(update.model), vector(reply.update.model), atol=1e-5)
    assert client.epsilon() == math.inf


@pytest.mark.parametrize("branches", [False, True])
def test_a_tie_that_the_server_does_not_know_counts_once_in_the_norm(branches):
    net, data = Custom(lambda x, a: a(x) if not branches or x.sum() > 0 else -a(x), a=tied()), rows()
    told = fm.Server({name: tensor.clone() for name, tensor in net.state_dict().items()}, "dp_sgd(0.1, 0)")
    expected, _ = by_a_plain_loop(net, *data, 0.1)
    fm.Client().fit(net, [data], told.instructions("a"), lr=1)
    torch.testing.assert_close(net.state_dict(), expected)


def test_dropout_follows_no_seed_that_others_could_know():
    def trained(net):
        torch.manual_seed(0)
        return vector(fm.Client().fit(copy.deepcopy(net), [rows(1)], "dp_sgd(1, 0)").model)

    net = nn.Sequential(nn.Linear(4, 99), nn.Dropout(), nn.Linear(99, 3))
    assert not np.allclose(trained(net), trained(net))


def test_class_weights_count():
    net, data, weights = nn.Linear(4, 3), rows(), torch.tensor([0.1, 1, 3])
    expected, clip = by_a_plain_loop(net, *data, None, nn.CrossEntropyLoss(weights, reduction="none"))
    fm.Client().fit(net, [data], fm.DPSGD(clip, 0), lr=1, loss=nn.CrossEntropyLoss(weights))
    torch.testing.assert_close(net.state_dict(), expected)


def summing(model, batch):
    """Each row is its own gradient."""
    return batch.sum(axis=0)


def moved(client, batches, told, size, **training):
    return -client.fit(np.zeros(size), batches, told, gradient=summing, **{"lr": 1} | training).model


def test_each_row_is_drawn_on_its_own_and_the_denominator_is_fixed():
    data = np.split(3 * np.eye(20), 4)
    drawn = np.array([moved(fm.Client(), data, "dp_sgd(2, 0)", 20, local_steps=1) for _ in range(300)]) * 5 / 2
    np.testing.assert_allclose(drawn, drawn > 0.5)
    assert stats.binomtest(round(drawn.sum()), drawn.size, 1 / 4).pvalue > 1e-7
    assert drawn.sum(axis=1).var() == pytest.approx(20 * 1 / 4 * 3 / 4, rel=0.5)
    assert 0.1 < drawn.mean(axis=0).min() < drawn.mean(axis=0).max() < 0.42


def test_the_noise_is_gaussian_fresh_and_secret_even_in_an_empty_batch():
    data, size = list(np.zeros((50, 2, 1))), 200_000
    found = []
    for steps in (1, 1, 16):
        np.random.seed(0)
        update = fm.Client().fit(
            np.zeros(size), data, "dp_sgd(0.5, 3)", gradient=lambda w, _: 0 * w, local_steps=steps, lr=1
        )
        found.append(update.model / (3 * 0.5 / 2 * steps**0.5))
        assert stats.kstest(found[-1], "norm").pvalue > 1e-7
        assert found[-1].std() == pytest.approx(1, abs=0.01)
    assert abs(np.corrcoef(found[:2])[0, 1]) < 0.02


def test_only_trained_tensors_get_noise_and_a_tie_gets_it_once():
    net = nn.Sequential(tied(), partly_frozen(), nn.InstanceNorm1d(1, track_running_stats=True))
    net.insert(2, nn.Unflatten(1, (1, 3))).append(nn.Flatten())
    server = fm.Server({name: tensor.clone() for name, tensor in net.state_dict().items()}, NOISY)
    server.step([fm.Client().fit(net, [rows()], server.instructions("0"))])
    start = dict(net.named_parameters(remove_duplicate=False))
    assert torch.equal(server.model["0.0.weight"], server.model["0.2.weight"])
    for name, tensor in server.model.items():
        assert name in start or set(tensor.unique().tolist()) <= {0, 1}, name


@pytest.mark.parametrize("flaw", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("kind", ["dense", "sequences", "a branch on values"])
def test_no_row_moves_the_sum_further_than_the_clip(kind, flaw):
    net, (inputs, targets) = MODULES[kind][0](), rows(shape=MODULES[kind][1])
    spoilt = torch.cat([inputs, torch.full_like(inputs[:1], flaw)]), torch.cat([targets, targets[:1]])
    sums = [
        len(data[0])
        * (vector(fm.Client().fit(copy.deepcopy(net), [data], "dp_sgd(1, 0)", lr=1).model) - vector(net.state_dict()))
        for data in ((inputs, targets), spoilt)
    ]
    assert np.linalg.norm(sums[0] - sums[1]) <= 1.0001


def test_a_factor_whose_square_underflows_is_still_clipped():
    net = nn.Linear(4, 1, bias=False)
    nn.init.zeros_(net.weight)
    update = fm.Client().fit(net, [(torch.full((1, 4), 1e-24), torch.tensor([1e18]))], "dp_sgd(1e-9, 0)", lr=1)
    assert np.linalg.norm(vector(update.model)) <= 1e-9


def test_an_error_on_a_row_stays_at_the_site_but_one_on_any_row_is_raised(caplog):
    def picky(x, a):
        if x.max() > 100 or (x == 1).all():
            raise ValueError("too large")
        return a(x)

    (inputs, targets), client = rows(), fm.Client()
    inputs[0, 0] = 1000
    assert client.fit(Custom(picky, a=nn.Linear(4, 3)), [(inputs, targets)], NOISY).weight == 12
    assert "too large" in caplog.text
    with pytest.raises(RuntimeError, match="shapes"):
        client.fit(nn.Linear(5, 3), [rows()], NOISY)
    with pytest.raises(fm.InvalidValueError, match="numbered from 0"):
        client.fit(nn.Linear(4, 2), [rows()], NOISY)
    assert ledger.read(client.state) == {(8, 1): 1}
    with pytest.raises(fm.InvalidValueError, match="numbered from 0"):
        client.fit(nn.Linear(4, 2), DataLoader(list(zip(*rows(), strict=True)), 12), NOISY)


def test_a_buffer_carries_nothing_from_one_row_to_the_next():
    class Remembering(nn.Linear):
        def forward(self, inputs):
            self.seen += inputs.sum()
            return super().forward(inputs) * (1 + self.seen - inputs.sum())

    plain, net = nn.Linear(4, 3), Remembering(4, 3)
    net.load_state_dict(plain.state_dict())
    net.register_buffer("seen", torch.zeros(()), persistent=False)
    ours, expected = (fm.Client().fit(one, [rows()], "dp_sgd(1, 0)").model for one in (net, plain))
    torch.testing.assert_close(ours, expected)
    assert net.seen == 0


class Tallying(nn.Embedding):
    def forward(self, tokens):
        self.weight.data[tokens] += 1
        return super().forward(tokens)


@pytest.mark.parametrize("table", [nn.Embedding(6, 4, max_norm=0.1), Tallying(6, 4)])
def test_a_frozen_parameter_keeps_no_trace_of_the_rows(table):
    net, before = nn.Sequential(table.requires_grad_(False), nn.Linear(4, 3)), table.weight.clone()
    tokens, targets = torch.tensor([2, 4, 4]), torch.arange(3)
    fm.Client().fit(net, [(tokens, targets)], NOISY)
    assert torch.equal(table.weight, before)


def test_a_torch_loss_takes_the_labels_of_a_dict():
    class Named(nn.Linear):
        def forward(self, input, labels):
            return super().forward(input)

    plain, net, (inputs, targets) = nn.Linear(4, 3), Named(4, 3), rows()
    net.load_state_dict(plain.state_dict())
    expected, clip = by_a_plain_loop(plain, inputs, targets, None)
    fm.Client().fit(net, [{"input": inputs, "labels": targets}], fm.DPSGD(clip, 0), loss=nn.CrossEntropyLoss(), lr=1)
    torch.testing.assert_close(net.state_dict(), expected)


def mixing(items):
    inputs, targets = torch.utils.data.default_collate(items)
    return inputs.mean(0).expand_as(inputs), targets


@pytest.mark.parametrize(
    "loader",
    [
        lambda x, y: DataLoader(TensorDataset(x[2:], y[2:]), 100, shuffle=True),
        lambda x, y: DataLoader(Subset(TensorDataset(x, y), range(2, 12)), 10),
        lambda x, y: DataLoader(list(zip(x, y, strict=True)), 10, sampler=range(2, 12)),
        lambda x, y: DataLoader(TensorDataset(x[2:], y[2:]), 10, collate_fn=mixing),
        lambda x, y: DataLoader(Subset(whole := TensorDataset(x, y), [2, 3]) + Subset(whole, range(4, 12)), 10),
        lambda x, y: iter([(x[2:].numpy(), y[2:].numpy())]),
    ],
)
def test_every_kind_of_loader_gives_the_same_rows(loader):
    net, (inputs, targets) = nn.Linear(4, 3), rows()
    expected, clip = by_a_plain_loop(net, inputs[2:], targets[2:], None)
    assert fm.Client().fit(net, loader(inputs, targets), fm.DPSGD(clip, 0), lr=1).weight == 10
    torch.testing.assert_close(net.state_dict(), expected)


def test_batches_of_several_shapes_are_all_drawn_from():
    data = [np.ones((2, 1, 3)), np.ones((2, 2, 3)) * 5]
    update = fm.Client().fit(
        np.zeros(1), data, "dp_sgd(99, 0)", gradient=lambda w, x: x.sum(keepdims=True)[0, 0], epochs=200, lr=1 / 400
    )
    assert -update.model[0] == pytest.approx((3 + 30) / 2, rel=0.25)


@pytest.mark.parametrize(
    ("net", "data", "message"),
    [
        (nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), [rows()], "GroupNorm"),
        (nn.Linear(4, 3), DataLoader(TensorDataset(*rows()), sampler=WeightedRandomSampler([1] * 12, 5)), "no sampler"),
        (nn.Linear(4, 3), DataLoader(Subset(TensorDataset(*rows()), [1, 1, 2])), "more than once"),
        (nn.Linear(4, 3), DataLoader((whole := TensorDataset(*rows())) + Subset(whole, [-1])), "more than once"),
        (nn.Linear(4, 3), DataLoader([rows(), rows()], collate_fn=lambda items: items[0]), "one row of each item"),
        (nn.Linear(4, 3), [rows()] * 2, "more than once"),
        (nn.Linear(4, 3), [(rows()[0].T, rows()[1])], "first axis"),
    ],
)
def test_what_would_mix_or_repeat_rows_is_refused(net, data, message):
    with pytest.raises(fm.InvalidValueError, match=message):
        fm.Client().fit(net, data, NOISY)


@pytest.mark.parametrize("other", ["ditto", "fine_tune", "per_fedavg"])
def test_algorithms_that_read_the_records_again_are_refused(other):
    with pytest.raises(fm.StrategyError, match="further gradients"):
        fm.Strategy(f"{NOISY}, {other}")
    for method in (fm.Client.fit, fm.Client.personalise):
        with pytest.raises(fm.StrategyError, match="further gradients"):
            method(fm.Client(privacy=NOISY), nn.Linear(4, 3), [rows()], other)


@pytest.mark.parametrize("others", ["fedprox(1), median", "scaffold", "personal(1), fednova", "client_momentum"])
def test_without_noise_or_clipping_it_changes_no_other_algorithm(others):
    def trained(strategy):
        torch.manual_seed(0)
        server, clients = fm.Server(net := MODULES["dense"][0](), strategy), [fm.Client(name) for name in "abc"]
        for _ in range(2):
            updates = []
            for seed, client in enumerate(clients):
                net.load_state_dict(server.model)
                told = bytes(server.instructions(client.name))
                updates.append(client.fit(net, [rows(seed=seed)], told, epochs=2, optimizer=torch.optim.SGD, lr=0.1))
            server.step(updates)
        return server.model

    torch.testing.assert_close(trained(f"dp_sgd(1e6, 0), {others}"), trained(others))


# The ledger

DATA = list(np.zeros((4, 5, 2)))


def reference(*events, delta=1e-5):
    accountant = dp_accounting.pld.PLDAccountant()
    for noise, rate, steps in events:
        accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise)), steps)
    return accountant.get_epsilon(delta)


def test_the_ledger_counts_every_step_across_rounds_and_restarts(tmp_path):
    client, idle = (fm.Client("oslo", file=tmp_path / "oslo.safetensors") for _ in range(2))
    assert client.epsilon() == 0
    moved(client, DATA, NOISY, 2, epochs=2)
    moved(fm.Client("oslo", file=tmp_path / "oslo.safetensors"), DATA[:2], "dp_sgd(1, 9)", 2, local_steps=3)
    moved(client, DATA, NOISY, 2, local_steps=1)
    for one in (client, idle, fm.Client.load(tmp_path / "oslo.safetensors"), fm.Client(state=client.state)):
        assert one.epsilon(1e-6) == pytest.approx(reference((8, 1 / 4, 9), (9, 1 / 2, 3), delta=1e-6), rel=1e-3)


def test_a_round_that_raises_is_charged(tmp_path):
    class FailsLate(fm.ClientAlgorithm):
        def keep(self, block, trained):
            raise RuntimeError

    with pytest.raises(RuntimeError):
        moved(fm.Client(file=tmp_path / "a.safetensors"), DATA, fm.Strategy(NOISY, FailsLate()), 2)
    assert ledger.read(fm.Client.load(tmp_path / "a.safetensors").state) == {(8, 1 / 4): 4}


@pytest.mark.parametrize("order", [("mean", NOISY), (NOISY, "mean"), (NOISY, "dp_sgd(1, 0)")])
def test_one_round_without_noise_makes_epsilon_infinite(order):
    client = fm.Client()
    for told in order:
        client = fm.Client(state=client.state)
        moved(client, DATA, told, 2)
    assert client.epsilon() == math.inf


def test_state_without_a_ledger_or_with_a_damaged_one_claims_nothing():
    assert fm.Client(state={"momentum": np.zeros(2)}).epsilon() == math.inf
    with pytest.raises(fm.InvalidValueError, match="damaged"):
        fm.Client(state={ledger.KEY: np.array([[8, 0.25, -4]])}).epsilon()


@pytest.mark.parametrize("plan", ["steps=12", "rounds=3"])
def test_a_budget_finds_the_noise_and_is_kept(plan):
    client, told = fm.Client(), f"dp_sgd(clip=1, epsilon=0.3, {plan})"
    for _ in range(3):
        moved(client, DATA, told, 2)
    with pytest.raises(fm.BudgetError):
        moved(client, DATA, told, 2)
    assert 0.297 < client.epsilon() <= 0.3
    with pytest.raises(fm.BudgetError):
        moved(fm.Client(privacy=NOISY), DATA, "dp_sgd(1, 8, epsilon=0.01)", 2)
    with pytest.raises(fm.StrategyError, match="planned"):
        moved(client, DATA, "dp_sgd(clip=1, epsilon=3)", 2)


def test_earlier_spending_counts_against_a_plan():
    client = fm.Client()
    moved(client, DATA, "dp_sgd(1, 4)", 2)
    with pytest.raises(fm.BudgetError):
        moved(client, DATA, "dp_sgd(clip=1, epsilon=0.3, steps=12)", 2)


@pytest.mark.parametrize(
    ("strategy", "noise"), [("mean", 8), ("dp_sgd(1e-9, 0)", 8), ("dp_sgd(1, 1, epsilon=999)", 8), ("dp_sgd(1, 9)", 9)]
)
def test_a_server_can_add_noise_but_not_remove_it_or_raise_the_budget(strategy, noise, tmp_path):
    size, budget = 20_000, 1.01 * reference((noise, 1 / 4, 4))
    fm.Client(privacy=fm.DPSGD(2, 8, epsilon=budget)).save(tmp_path / "a.safetensors")
    client, told = fm.Client.load(tmp_path / "a.safetensors"), fm.Server(np.zeros(size), strategy).instructions("a")
    data = list(np.zeros((4, 5, size)))
    assert moved(client, data, told, size).std() == pytest.approx(2 * noise * 4**0.5 / 5, rel=0.03)
    with pytest.raises(fm.BudgetError):
        moved(client, data, told, size)
    assert ledger.read(client.state) == {(noise, 1 / 4): 4}


@pytest.mark.parametrize("older_terms", [None, "dp_sgd(1, 1)"])
def test_the_terms_in_a_file_bind_every_client_that_shares_it(older_terms, tmp_path):
    file, net = tmp_path / "oslo.safetensors", nn.Linear(4, 3)
    early, state = fm.Client(file=file), fm.Client(privacy=older_terms).state
    fm.Client(privacy=NOISY, file=file).fit(net, [rows()])
    early.fit(net, [rows()])
    fm.Client(state=state, file=file).fit(net, [rows()])
    assert ledger.read(fm.Client.load(file).state) == {(8, 1): 3}


def test_a_private_site_refuses_a_loop_that_it_cannot_see():
    net = nn.Linear(4, 3)
    for client, told in ((fm.Client(privacy=NOISY), "mean"), (fm.Client(), NOISY)):
        with pytest.raises(fm.StrategyError, match=r"needs Client\.fit"):
            client.correcting(net, torch.optim.SGD(net.parameters()), told, weight=1).__enter__()


# An audit


def audited(noise, canaries=500, steps=4, doubt=1e-5):
    """A lower bound on ε from the release alone, and the ε that the client claims.

    Each canary is a row with a coordinate of its own, and the other coordinates have none. Coordinates are
    independent, so each is one trial of telling a site with that row from one without.
    """

    def gradient(model, row):
        return 100.0 * (np.arange(len(model)) == row[0])

    client, size, data = fm.Client(), 20 * canaries, np.split(np.arange(canaries), 2)
    update = client.fit(np.zeros(size), data, fm.DPSGD(1, noise), gradient=gradient, local_steps=steps, lr=1)
    guesses = -update.model * canaries / 2 > 1.5
    hits, false = guesses[:canaries].sum(), guesses[canaries:].sum()
    least_hits = stats.beta.ppf(doubt, hits, canaries - hits + 1)
    most_false = stats.beta.ppf(1 - doubt, false + 1, size - canaries - false)
    return math.log((least_hits - 1e-5) / most_false), client.epsilon()


@pytest.mark.slow
def test_canaries_reveal_less_than_is_claimed_and_more_once_the_noise_is_weakened():
    bound, claim = audited(1.5)
    assert 0.1 < bound < claim < audited(1.5 / 8)[0]
