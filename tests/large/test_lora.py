"""Adapters merge as products. The references form each product in full, or are PEFT itself."""

import copy
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import fedmeld as fm
from fedmeld.round import products

SHAPES = {"up": (30, 17), "down": (5, 30)}


@pytest.fixture(autouse=True)
def in_scratch(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def key(module, factor):
    return f"base_model.model.{module}.lora_{factor}.weight"


def save(name, factors, others=None, **config):
    Path(name).mkdir()
    tensors = {
        key(m, f): np.ascontiguousarray(t, "f4") for m, pair in factors.items() for f, t in zip("BA", pair, strict=True)
    }
    save_file(tensors | (others or {}), f"{name}/adapter_model.safetensors")
    rank = len(next(iter(factors.values()))[1])
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank} | config
    Path(name, "adapter_config.json").write_text(json.dumps(config))
    return name


def formed(tensors, config=None):
    """Each layer's scaling comes from the config by PEFT's rule."""
    config = config or tensors.config

    def product(m):
        alpha = next((v for k, v in config.get("alpha_pattern", {}).items() if k == f"^{m}"), config["lora_alpha"])
        return (
            alpha / len(tensors[key(m, "A")]) * tensors[key(m, "B")].astype(float) @ tensors[key(m, "A")].astype(float)
        )

    return {m: product(m) for m in SHAPES} | {"head": tensors["head"].astype(float)}


def random_adapter(name, rng, rank, alpha=3.0):
    factors = {
        m: (rng.normal(size=(rows, rank)), rng.normal(size=(rank, columns))) for m, (rows, columns) in SHAPES.items()
    }
    save(name, factors, {"head": rng.normal(size=4).astype("f4") * 9}, lora_alpha=alpha)
    return name, formed(load_file(f"{name}/adapter_model.safetensors"), {"lora_alpha": alpha})


class ClampedMean(fm.Rule):
    def combine(self, cohort, context):
        return cohort.matrix().clip(-1, 1).mean(axis=0)


def test_two_rank_one_adapters_merge_to_their_mean_product(fedmeld):
    sites = [save(f"site{k}", {"fc": (np.eye(2)[:, [k]], np.eye(2)[[k]])}) for k in range(2)]
    merged = fm.aggregate(sites)
    assert_allclose(merged[key("fc", "B")] @ merged[key("fc", "A")], np.diag([0.5, 0.5]), atol=1e-7)
    assert (merged.config["r"], merged.config["lora_alpha"], merged.error) == (2, 2, 0)
    code, out, _ = fedmeld("aggregate", *sites, "-o", "out", "--rank", 1, "--weights", "4,3", "--json")
    assert (code, json.loads(out)["error"]) == (0, pytest.approx(0.6))
    assert json.loads(Path("out/fedmeld.json").read_text())["error"] == pytest.approx(0.6)


@pytest.mark.parametrize(
    "strategy",
    [
        "mean", "krum", "multi_krum(f=2)", "geometric_median", "mda(f=2)", "caf(f=2)", "smea(f=2)", "cge(f=2)",
        "monna(f=2, trusted='1')", "centered_clipping(steps=3)", "arc(f=2), nnm(f=2), geometric_median",
        "bucketing, multi_krum(f=1)", "clip(5), mean, sgd(lr=0.7)", "median", "nnm(f=2), trimmed_mean(f=2)",
        "meamed(f=2)", "bulyan(f=1)", "private_mean(clip=9, insecure_noise_seed=1, noise_multiplier=0)", ClampedMean(),
    ],
)  # fmt: skip
@pytest.mark.parametrize("alpha", [3.0, 1e25])
def test_every_rule_agrees_with_the_formed_products(strategy, alpha, rng, monkeypatch):
    monkeypatch.setattr(products, "_MOST_STACKED_RANK", 9)
    sites, models = zip(*(random_adapter(str(k), rng, 1 + k % 4, 3.0 if k else alpha) for k in range(10)), strict=True)
    base_site, base = random_adapter("base", rng, 2)
    expected = fm.aggregate(models, strategy, base=base, weights=range(1, 11))
    result = formed(fm.aggregate(sites, strategy, base=base_site, weights=range(1, 11)))
    for name, tensor in expected.items():
        assert_allclose(result[name], tensor, atol=2e-5 * np.abs(tensor).max())


def test_a_cut_is_the_best_of_its_rank_and_its_error_is_true(rng):
    sites, models = zip(*(random_adapter(str(k), rng, k + 2) for k in range(3)), strict=True)
    exact, merged = fm.aggregate(models), fm.aggregate(sites, rank=3)
    lost = sum(np.square(np.linalg.svd(exact[m])[1][3:]).sum() for m in SHAPES)
    assert [len(merged[key(m, "A")]) for m in SHAPES] == [3, 3]
    assert sum(np.square(formed(merged)[m] - exact[m]).sum() for m in SHAPES) == pytest.approx(lost, rel=1e-5)
    assert merged.error == pytest.approx(np.sqrt(lost / sum(np.square(exact[m]).sum() for m in SHAPES)))


def test_a_small_adapter_beside_a_large_base_is_not_taken_for_a_delta(rng):
    (base, _), (small, model) = random_adapter("base", rng, 5, alpha=5), random_adapter("small", rng, 1, alpha=1)
    for name in (base, small):
        tensors = load_file(f"{name}/adapter_model.safetensors")
        save_file(tensors | {"head": np.zeros(4, "f4")}, f"{name}/adapter_model.safetensors")
    assert_allclose(formed(fm.aggregate([small], "sgd", base=base))["up"], model["up"], atol=1e-5)


def test_a_shared_factor_keeps_the_rank(rng):
    shared = rng.normal(size=(2, 20))
    assert fm.aggregate([save(str(k), {"fc": (rng.normal(size=(9, 2)), shared)}) for k in range(4)]).config["r"] == 2


def test_factors_that_cancel_cannot_hide_a_payload(rng):
    b, a = rng.normal(size=(8, 1)), rng.normal(size=(1, 8))
    sites = [save(str(k), {"fc": (b * (1 + k / 100), a)}) for k in range(4)]
    huge, payload = np.full((8, 1), 2.0**60), np.full((8, 1), 1e3)
    hostile = save("hostile", {"fc": (np.hstack([b, huge, -huge, payload]), np.vstack([a, a, a, a]))})
    merged = fm.aggregate([hostile, *sites], "multi_krum(f=1)")
    assert_allclose(merged[key("fc", "B")] @ merged[key("fc", "A")], 1.015 * b @ a, atol=0.1)


@pytest.mark.parametrize("alpha", [float("nan"), float("inf"), 1e300])
@pytest.mark.parametrize("strategy", ["mean", "geometric_median"])
def test_a_scaling_that_is_not_finite_is_left_out(alpha, strategy, rng):
    sites = [random_adapter(str(k), rng, 2)[0] for k in range(5)]
    Path("1/adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": alpha}))
    with pytest.warns(fm.FedmeldWarning, match="Left out model '1'.*(scaling|overflows)"):
        merged = fm.aggregate(sites, strategy)
    assert_allclose(formed(merged)["up"], formed(fm.aggregate([sites[0], *sites[2:]], strategy))["up"], atol=1e-5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"a_future_variant": {"on": 1}}, "a_future_variant"),
        ({"peft_type": "IA3"}, "only LORA"),
        ({"init_lora_weights": "pissa"}, "frozen weights"),
        ({"lora_alpha": "16"}, "must be a number"),
        ({"lora_alpha": 10**400}, "must be a number"),
        ({"r": 0}, "rank 0"),
        ({"alpha_pattern": ["fc"]}, "not a mapping"),
        ({"alpha_pattern": {"(.*.*)*x": 1}}, "too intricate"),
        ({"alpha_pattern": {"(": 1}}, "not a regular expression"),
    ],
)
def test_a_config_that_is_no_plain_product_is_refused(config, message):
    with pytest.raises(fm.ModelError, match=f"'site'.*{message}"):
        fm.aggregate([save("site", {"fc": (np.ones((2, 1)), np.ones((1, 2)))}, **config)])


def test_other_mistakes():
    one, other = (save(str(n), {"fc": (np.ones((n, 1)), np.ones((1, 2)))}) for n in (2, 3))
    np.save("plain.npy", np.ones(2))
    for models, options, message in [
        ([one, other], {}, r"'3'.*\(3, 2\), not \(2, 2\)"),
        ([one, "plain.npy"], {}, "only with adapters"),
        ([one], {"output": "out.safetensors"}, "name a folder"),
        ([one, f"{one}/adapter_model.safetensors"], {}, "given twice"),
        ([one], {"rank": 0}, "rank"),
        (["plain.npy"], {"rank": 2}, "only to LoRA"),
        ([[1.0]], {"rank": 2}, "only to LoRA"),
    ]:
        with pytest.raises(fm.FedmeldError, match=message):
            fm.aggregate(models, **options)


def test_a_merge_at_the_clients_rank_keeps_their_config(rng):
    config = {
        "lora_alpha": 16, "use_rslora": True, "rank_pattern": {"down": 3}, "alpha_pattern": {"down": 5},
        "peft_version": "0.18.0", "target_modules": ".*(up|down)", "base_model_name_or_path": "acme/small",
    }  # fmt: skip
    factors = {m: (rng.normal(size=(9, r)), rng.normal(size=(r, 8))) for m, r in (("up", 2), ("down", 3))}
    sites = [save(name, factors, **config) for name in "ab"]
    merged = fm.aggregate(sites)
    assert merged.config.items() >= (config | {"r": 2}).items()
    for name, tensor in load_file("a/adapter_model.safetensors").items():
        assert_allclose(merged[name], tensor, atol=1e-6)
    cut = fm.aggregate(sites, rank=1).config
    assert (cut["r"], cut["use_rslora"], cut["target_modules"]) == (1, True, config["target_modules"])
    alphas = {m: cut["alpha_pattern"].get(f"^{m}", cut["lora_alpha"]) for m in factors}
    assert alphas == pytest.approx({"up": 16 / 2**0.5, "down": 5 / 3**0.5})


@pytest.mark.parametrize("strategy", ["krum(f=1)", "median"])
@pytest.mark.parametrize("options", [{}, {"rank": 2}, {"output": "out"}])
def test_a_layer_that_only_an_outvoted_client_targets_is_left_out(strategy, options, rng):
    pair = rng.normal(size=(6, 2)), rng.normal(size=(2, 6))
    sites = [save(str(k), {"fc": pair} | ({} if k else {"bogus": pair})) for k in range(5)]
    merged = fm.aggregate(sites, strategy, **options)
    names = load_file("out/adapter_model.safetensors") if "output" in options else merged
    assert set(names) == {key("fc", "A"), key("fc", "B")}


def site(name, files=None, **config):
    save(name, {"fc": (np.ones((2, 1)), np.ones((1, 2)))}, **config)
    for file, content in (files or {}).items():
        Path(name, file).write_text(content if isinstance(content, str) else json.dumps(content))
    return name


def model_named(name):
    return {"base_model_name_or_path": name}


def file(name, content):
    return {"files": {name: content}}


def tokenizer(*added):
    tokens = [{"id": 2 + place, "content": token} for place, token in enumerate(added)]
    return file("tokenizer.json", {"model": {"vocab": {"dog": 1, "cat": 0}}, "added_tokens": tokens})


@pytest.mark.parametrize(
    ("usual", "odd", "topic"),
    [
        (model_named("acme/small"), model_named("acme/large"), "base model.*base_model_name_or_path"),
        (model_named("acme/small"), model_named("other/small"), "base model"),
        (model_named("acme/small"), model_named("/data/checkpoint-9"), "base model"),
        (file("vocab.txt", "cat\ndog\n"), file("vocab.json", {"dog": 0, "cat": 1}), "vocabulary"),
        (file("spiece.model", "one"), file("spiece.model", "two"), "vocabulary"),
        (tokenizer("<a>", "<b>"), tokenizer("<b>", "<a>"), "added tokens"),
        (*(file("config.json", {"id2label": dict(enumerate(order))}) for order in ("xy", "yx")), "label order"),
    ],
)
def test_an_adapter_for_another_model_is_refused_by_name(usual, odd, topic):
    sites = [site("odd", **odd), site("oslo", **usual), site("bern", **usual)]
    for models, base in ((sites, None), (sites[:1], "oslo")):
        with pytest.raises(fm.ModelError, match=f"^Model 'odd'.*{topic}"):
            fm.aggregate(models, base=base)
    with pytest.raises(fm.ModelError, match=topic):
        fm.aggregate(sites[:2])
    for initial in ("oslo", load_file("oslo/adapter_model.safetensors")):
        report = fm.Server(initial).step([bytes(fm.Update(name, client=name)) for name in sites])
        assert report.accepted == ["bern", "oslo"]
        assert re.search(topic, report.rejected["odd"])


@pytest.mark.parametrize(
    "spellings",
    [
        [
            *map(
                model_named,
                ("acme/Small", "small", "/srv/models/small/", r"C:\hub\models--acme--small\snapshots\1f", None),
            )
        ],
        [file("vocab.txt", "cat\r\ndog\r\n"), file("vocab.json", {"cat": 0, "dog": 1}), tokenizer("<pad>"), {}],
        [file("config.json", {"id2label": dict(enumerate(order))}) for order in ("xy", "XY", ["LABEL_0", "LABEL_1"])],
    ],
)
@pytest.mark.filterwarnings("ignore::fedmeld.FedmeldWarning")
def test_other_spellings_of_the_same_model_merge(spellings):
    merged = fm.aggregate([site(str(k), **spelling) for k, spelling in enumerate(spellings)])
    assert_allclose(merged[key("fc", "B")], 1)


def test_a_server_converts_each_clients_scaling_to_its_own(rng):
    initial = random_adapter("initial", rng, 2, alpha=8)[0]
    sites, models = zip(*(random_adapter(str(k), rng, 2, alpha=4 * (k + 1)) for k in range(3)), strict=True)
    server = fm.Server(initial)
    server.step(fm.Update(name, client=name) for name in sites)
    u, values, vt = np.linalg.svd(fm.aggregate(models)["up"])
    assert_allclose(formed(server.model, {"lora_alpha": 8})["up"], u[:, :2] * values[:2] @ vt[:2], atol=1e-4)
    with pytest.raises(fm.RoundError, match=r"scaling.*PeftModel or an adapter folder"):
        fm.Server(load_file("initial/adapter_model.safetensors")).step(sites)


def llama():
    from transformers import LlamaConfig, LlamaForSequenceClassification

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 1}
    net = LlamaForSequenceClassification(LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes))
    return net, {"task_type": "SEQ_CLS"}, ["q_proj", "v_proj", "down_proj"]


def gpt2():
    from transformers import GPT2Config, GPT2Model

    net = GPT2Model(GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0))
    return net, {"fan_in_fan_out": True, "bias": "all"}, ["c_attn", "wte", "c_fc"]


def convolutions():
    net = torch.nn.ModuleDict(
        {"a": torch.nn.Conv2d(3, 20, 3), "b": torch.nn.Linear(7, 9), "c": torch.nn.Conv1d(4, 6, 1)}
    )
    return net, {"lora_bias": True}, None


@pytest.mark.slow
@pytest.mark.parametrize("make", [llama, gpt2, convolutions])
def test_real_adapters_of_mixed_rank_merge_to_the_mean_of_their_models(make):
    from peft import LoraConfig, PeftModel, get_peft_model

    torch.manual_seed(0)
    net, shared, targets = make()
    first = (targets or ["a"])[0]
    variants = [
        {"r": 2, "lora_alpha": 16},
        {"r": 8, "lora_alpha": 4, "use_rslora": True},
        {"r": 4, "lora_alpha": 8, "rank_pattern": {first: 3}, "alpha_pattern": {rf"(1\..*{first}|^b)": 30}},
    ]
    wholes = []
    for k, variant in enumerate(variants):
        modules = targets[: k + 1] if targets else list("abc")
        tuned = get_peft_model(copy.deepcopy(net), LoraConfig(target_modules=modules, **shared, **variant))
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                torch.nn.init.normal_(parameter, std=0.1)
        tuned.save_pretrained(f"site{k}", safe_serialization=bool(k))
        wholes.append(tuned.merge_and_unload().state_dict())
    out = fm.aggregate(["site0", "site1", "site2"], weights=[1, 2, 5], output="out")
    merged = PeftModel.from_pretrained(copy.deepcopy(net), out).merge_and_unload().state_dict()
    expected = {name: (wholes[0][name] + 2 * wholes[1][name] + 5 * wholes[2][name]) / 8 for name in merged}
    torch.testing.assert_close(dict(merged), expected, rtol=0, atol=1e-6)
    again = fm.aggregate([out], rank=2, output="again")
    assert PeftModel.from_pretrained(net, again).peft_config["default"].r == 2
