"""LoRA's factors through every interface. The references run the same rounds on products formed in full."""

import copy
import tracemalloc
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import fedmeld as fm
from fedmeld.round import products

A, B = "fc.lora_A.weight", "fc.lora_B.weight"


def best(matrix, rank):
    u, values, vt = np.linalg.svd(matrix, full_matrices=False)
    return u[:, :rank] * values[:rank] @ vt[:rank]


def product(model):
    return model[B].astype(float) @ model[A].astype(float)


def dense(model):
    return {"fc": product(model), "head": model["head"].astype(float)}


def start(rng, dtype="f4", rows=12, columns=20, rank=3):
    tensors = {A: rng.normal(size=(rank, columns)) / 4, B: np.zeros((rows, rank)), "head": np.ones(5)}
    return {name: tensor.astype(dtype) for name, tensor in tensors.items()}


def trained(model, rng, by=0.05):
    return {name: (t + by * rng.normal(size=t.shape)).astype(t.dtype) for name, t in model.items()}


class LayerMedians(fm.Rule):
    def combine(self, cohort, context):
        return cohort.joined([layer.reduce(partial(np.median, axis=0)) for layer in cohort.layers().values()])


@pytest.mark.parametrize(
    "strategy",
    [
        "mean", "multi_krum(f=1)", "clip(0.3), mean, sgd(lr=0.7)", "fednova", "fedprox, geometric_median", "median",
        "trimmed_mean(f=1), momentum(beta=0.5)", "adam(lr=0.01)", "centered_clipping", "fltrust", LayerMedians(),
        "few_sites", "equalise",
        "private_mean(clip=0.3, noise_multiplier=0.1, insecure_noise_seed=1)", "attention, mean",
        "private_mean(clip=0.3, noise_multiplier=0.1, noise='blt', rounds=3, insecure_noise_seed=1)",
    ],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_each_round_is_the_best_cut_of_the_same_round_on_products(strategy, dtype, rng):
    model = start(rng, dtype)
    validate = {"validate": lambda model: float(model["head"][0])}
    server = fm.Server(model, strategy, trusted_update=lambda _: own, **validate)
    plain = fm.Server(dense(model), strategy, trusted_update=lambda _: dense(own), **validate)
    for _ in range(3):
        own, *clients = (trained(server.model, rng) for _ in range(7))
        ours = server.step([fm.Update(client, k + 1, steps=k + 2) for k, client in enumerate(clients)])
        theirs = plain.step([fm.Update(dense(client), k + 1, steps=k + 2) for k, client in enumerate(clients)])
        assert_allclose(product(server.model), best(plain.model["fc"], 3), atol=2e-5 if dtype == "f4" else 1e-7)
        assert_allclose(server.model["head"], plain.model["head"], atol=1e-5)
        assert ours.norms == pytest.approx(theirs.norms, rel=1e-5)
        assert {t.dtype for t in server.model.values()} == {np.dtype(dtype)}
        plain.adopt(dense(server.model))


def through_files(models, strategy, folder, **options):
    for k, model in enumerate(models):
        save_file({name: np.ascontiguousarray(t) for name, t in model.items()}, folder / f"{k}.safetensors")
    paths = [folder / f"{k}.safetensors" for k in range(len(models))]
    return load_file(fm.aggregate(paths, strategy, output=folder / "out.safetensors", **options))


def through_server(models, strategy, folder, send=lambda model, base: fm.Update(model)):
    base = {name: np.ones_like(tensor) / 64 for name, tensor in models[0].items()}
    server = fm.Server(base, strategy)
    assert not server.step(send(model, base) for model in models).rejected
    return server.model


INTERFACES = {
    "dicts": lambda models, strategy, folder, **options: fm.aggregate(models, strategy, **options),
    "files": through_files,
    "server": through_server,
    "deltas": partial(through_server, send=lambda m, base: bytes(fm.Update(delta={k: m[k] - base[k] for k in m}))),
}
SPELLINGS = {
    "peft": ("base_model.model.q.lora_B.default.weight", "base_model.model.q.lora_A.default.weight", False),
    "peft embedding": ("e.lora_embedding_B.mine", "e.lora_embedding_A.mine", False),
    "loralib": ("q.lora_B", "q.lora_A", False),
    "torchtune": ("q.lora_b.weight", "q.lora_a.weight", False),
    "diffusers": ("attn.to_q_lora.up.weight", "attn.to_q_lora.down.weight", False),
    "kohya": ("lora_unet_q.lora_up.weight", "lora_unet_q.lora_down.weight", False),
    "keras": ("dense/lora_kernel_b", "dense/lora_kernel_a", True),
    "keras embedding": ("e/lora_embeddings_b", "e/lora_embeddings_a", True),
    "flax": ("q.lora.lora_b", "q.lora.lora_a", True),
    "x @ A @ B": ("q.lora_B", "q.lora_A", True),
}


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(("strategy", "rule"), [("mean", np.mean), ("median", np.median)])
def test_every_spelling_merges_as_products(interface, spelling, strategy, rule, rng, tmp_path):
    b, a, transposed = SPELLINGS[spelling]
    turn = np.transpose if transposed else np.asarray
    pairs = [(rng.normal(size=(6, 2)), rng.normal(size=(2, 6))) for _ in range(3)]
    merged = INTERFACES[interface]([{a: turn(y), b: turn(x)} for x, y in pairs], strategy, tmp_path)
    assert_allclose(turn(merged[b]) @ turn(merged[a]), best(rule([x @ y for x, y in pairs], axis=0), 2), atol=1e-9)


@pytest.mark.parametrize(
    ("b", "a", "b_shape", "a_shape", "formula"),
    [
        (B, A, (7, 2, 1, 1), (2, 4, 3, 3), "orxy,rihw->oihw"),
        ("c/lora_kernel_b", "c/lora_kernel_a", (2, 7), (3, 3, 4, 2), "ro,hwir->ohwi"),
    ],
)
@pytest.mark.parametrize("interface", ["dicts", "files"])
@pytest.mark.parametrize("rank", [None, 1, 4])
def test_convolutions_keep_their_shapes_or_take_a_rank(b, a, b_shape, a_shape, formula, interface, rank, rng, tmp_path):
    models = [{b: rng.normal(size=b_shape), a: rng.normal(size=a_shape), "n": np.array(k)} for k in range(3)]
    merged = INTERFACES[interface](models, "mean", tmp_path, rank=rank)
    mean, found = (np.mean([np.einsum(formula, m[b], m[a]) for m in given], axis=0) for given in (models, [merged]))
    assert_allclose(found.reshape(7, -1), best(mean.reshape(7, -1), rank or 2), atol=1e-9)
    assert (merged["n"], merged[a].shape) == (1, tuple(rank or 2 if side == 2 else side for side in a_shape))


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_kohyas_alpha_is_part_of_the_product(interface, dtype, rng, tmp_path):
    up, down, alpha = "lora_q.lora_up.weight", "lora_q.lora_down.weight", "lora_q.alpha"
    models = [
        {up: rng.normal(size=(6, 2)), down: rng.normal(size=(2, 5)), alpha: np.array(k, dtype)} for k in (1, 4, 8)
    ]
    if interface in ("server", "deltas"):
        (server := fm.Server(models[1])).step(models)
        merged = server.model
    else:
        merged = INTERFACES[interface](models, "mean", tmp_path)
    assert merged[alpha] == 4
    assert_allclose(
        2 * merged[up] @ merged[down], best(sum(m[alpha] / 6 * m[up] @ m[down] for m in models), 2), atol=1e-9
    )


@pytest.mark.parametrize("strategy", ["mean", "median", "krum"])
@pytest.mark.parametrize("case", ["trained", "b is zero", "a is zero", "rank one", "rank above the sides", "bfloat16"])
def test_identical_updates_come_back_as_they_are(strategy, case, rng):
    rank = 7 if case == "rank above the sides" else 3
    b, a = rng.normal(size=(6, rank)) * (case != "b is zero"), rng.normal(size=(rank, 5)) * (case != "a is zero")
    b[:, 1:] *= case != "rank one"
    model = {B: b.astype(ml_dtypes.bfloat16 if case == "bfloat16" else "f4")}
    model[A] = a.astype(model[B].dtype)
    merged = fm.aggregate([copy.deepcopy(model) for _ in range(5)], strategy)
    assert_allclose(product(merged), product(model), atol=1e-5)
    for name in [A] if rank == 7 else [A, B]:
        assert merged[name].dtype == model[name].dtype
        assert_allclose(merged[name].astype(float), model[name].astype(float), atol=1e-5)


@pytest.mark.parametrize("strategy", ["mean", "median", "monna(f=1, trusted='0')"])
def test_a_stays_near_the_clients_and_no_one_client_sets_its_scale(strategy, rng):
    server = fm.Server(start(rng, columns=200), strategy)
    for _ in range(10):
        sent, drift = server.model, rng.normal(size=(12, 3)) / 10
        clients = [trained(sent | {B: (sent[B] + drift).astype("f4")}, rng, 0.003) for _ in range(5)]
        mixing = np.diag([1e3, 1, 1e-3]).astype("f4")  # the same product, in factors that would ruin training
        clients[0] |= {B: clients[0][B] @ np.linalg.inv(mixing), A: mixing @ clients[0][A]}
        assert not server.step(clients).rejected
        assert np.linalg.norm(server.model[A] - sent[A]) < 0.05 * np.linalg.norm(sent[A])


def test_under_privacy_the_factors_tell_only_the_noised_product(rng):
    model = start(rng, "f8")
    clients, found = [trained(model, rng) for _ in range(3)], []
    for scale in (1, 3):
        server = fm.Server(model, "private_mean(clip=1, noise_multiplier=0.01, insecure_noise_seed=1)")
        server.step([client | {A: client[A] * scale, B: client[B] / scale} for client in clients])
        found.append(server.model[A])
    assert_allclose(*found, atol=1e-9)


@pytest.mark.parametrize("strategy", ["mean, sgd(lr=0.002)", "median, sgd(lr=0.002)"])
def test_small_steps_add_up_in_bfloat16(strategy, rng):
    model = {name: t.astype(ml_dtypes.bfloat16) for name, t in trained(start(rng), rng, 0.5).items()}
    server = fm.Server(model, strategy)
    for _ in range(50):  # each step is below half of bfloat16's spacing
        sent = server.model
        server.step([{B: sent[B] * 1.5, A: sent[A].copy(), "head": sent["head"] * 1.5} for _ in range(3)])
    for name, tensor in dense(server.model).items():
        assert np.linalg.norm(tensor) / np.linalg.norm(dense(model)[name]) == pytest.approx(1.001**50, abs=0.005)


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_a_run_resumes_with_the_same_bits(dtype, rng, tmp_path):
    server = fm.Server(start(rng, dtype), "trimmed_mean(f=1), adam(lr=0.01)", checkpoints=tmp_path)
    server.step([trained(server.model, rng) for _ in range(4)])
    resumed, clients = fm.Server.load(tmp_path, checkpoints=None), [trained(server.model, rng) for _ in range(4)]
    for one in (server, resumed):
        one.step(clients)
    for name, tensor in server.model.items():
        assert_array_equal(resumed.model[name], tensor)


@pytest.mark.parametrize("strategy", ["mean", "median"])
@pytest.mark.parametrize(("dtype", "huge"), [("f4", 1e30), ("f4", np.nan), ("f2", 6e4)])
def test_huge_factors_cannot_stall_a_round(strategy, dtype, huge, rng):
    server = fm.Server(start(rng, dtype), strategy)
    clients = [trained(server.model, rng) for _ in range(5)]
    clients[0][A][:], clients[0][B][:] = huge, huge
    assert list(server.step(clients).rejected) == ["0"]
    assert np.isfinite(product(server.model)).all()


def test_robust_screens_each_round_of_products_on_its_own(rng):
    server = fm.Server(start(rng), "robust")
    for _ in range(3):
        model, clients = server.model, [trained(server.model, rng) for _ in range(7)]
        server.step(clients)
        expected = fm.aggregate(list(map(dense, clients)), "robust", base=dense(model))
        assert_allclose(product(server.model), best(expected["fc"], 3), atol=2e-5)


def test_huge_products_that_cancel_in_a_bucket_are_measured_rightly(rng):
    a, huge, payload = np.eye(2, 6), np.array([[1e10, 0]] * 4), np.array([[0, 100.0]] * 4)
    bs = [huge, payload - huge, *(rng.normal(size=(4, 2)) for _ in range(6))]
    for seed in range(15):
        merge = partial(fm.aggregate, strategy="bucketing(2), geometric_median", seed=seed)
        assert_allclose(product(merge([{A: a.copy(), B: b} for b in bs])), merge([b @ a for b in bs]), atol=1e-4)


def test_frozen_and_tied_tensors_and_statistics_keep_their_roles(rng):
    def whole(model, variance):
        rest = {"bn.running_mean": np.zeros(2), "bn.running_var": np.full(2, variance), "base": np.arange(3.0)}
        return model | rest | {name.replace("fc", "again"): model[name] for name in (A, B)}

    model = trained(start(rng), rng)
    server = fm.Server(whole(model, 1.0), "momentum(lr=3)", frozen=["base"])
    server.step([whole(trained(model, rng), variance) for variance in (0.1, 0.3)])
    assert_allclose(server.model["bn.running_var"], 0.2)
    assert_array_equal(server.model["again.lora_B.weight"], server.model[B])
    assert server.model["base"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("options", [{"frozen": [A]}, {"trained": ["*lora*"]}])
def test_factors_merge_linearly_beside_a_frozen_one_or_when_asked(options, rng):
    model = start(rng)
    clients = [trained(model, rng) | {A: model[A].copy()} for _ in range(2)]
    server = fm.Server(model, "scaffold", **options)
    server.step([fm.Update(client, client=str(k), steps=1, lr=0.1) for k, client in enumerate(clients)])
    assert_allclose(server.model[B], (clients[0][B] + clients[1][B]) / 2, atol=1e-7)
    with pytest.raises(fm.StrategyError, match=r"scaffold.*Freeze every A"):
        fm.Server(model, "scaffold")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m | {"fc.lora_magnitude_vector": np.ones(12)}, "DoRA"),
        (lambda m: m | {"fc.lora_E.default": np.ones((3, 1))}, "variant"),
        (lambda m: {"fc.hada_w1_a": m[B], "fc.hada_w1_b": m[A]}, "LoHa"),
        (lambda m: m | {B: np.ones((12, 1))}, "do not multiply"),
        (lambda m: m | {"other.lora_A.weight": m[A], "other.lora_B.weight": m[B].copy()}, "tied"),
        (lambda m: list(m.values()), r"look like LoRA.*ArrayRecord.*trained=\[0, 1\]"),
        (lambda m: [m[k] + 1 for k in (A, B, A, B, "head")], "look like LoRA"),
    ],
)
def test_what_is_no_plain_product_is_refused_unless_told_to_average(change, message, rng):
    models = [change(start(rng)) for _ in range(2)]
    for merge in (partial(fm.aggregate, models), partial(fm.Server, models[0])):
        with pytest.raises(fm.ModelError, match=message):
            merge()
        merge(trained="*")


def test_an_ordinary_bottleneck_in_a_list_is_not_taken_for_factors(rng):
    models = [[rng.normal(size=shape) for shape in ((2, 32), (32, 2), (32,))] for _ in range(2)]
    assert_allclose(fm.aggregate(models)[0], (models[0][0] + models[1][0]) / 2)
    assert not fm.Server([np.ones((9, 32)), np.zeros((1, 32)), np.ones((32, 1))]).layout.pairs  # a row of biases


@pytest.mark.parametrize("strategy", ["mean", "clip(1), mean", "multi_krum(f=1), sgd(lr=0.5)"])
def test_rules_that_combine_whole_updates_form_no_product(strategy, rng, monkeypatch):
    monkeypatch.delattr(products.Formed, "read")
    server = fm.Server(start(rng), strategy)
    assert len(server.step([trained(server.model, rng) for _ in range(5)]).accepted) == 5


def test_memory_does_not_hold_every_clients_products(rng, monkeypatch):
    monkeypatch.setenv("FEDMELD_THREADS", "1")
    layers = [start(rng, rows=64, columns=2048, rank=2) for _ in range(12)]
    model = {f"{k}.{name}": tensor for k, layer in enumerate(layers) for name, tensor in layer.items()}
    clients = [trained(model, rng) for _ in range(12)]
    fm.aggregate([start(rng) for _ in range(12)], "median")  # loads the kernels
    tracemalloc.start()
    fm.aggregate(clients, "median")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * 12 * 64 * 2048 * 4 / 2
