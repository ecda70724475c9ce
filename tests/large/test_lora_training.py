"""Adapters that real frameworks made and trained. The references are the frameworks' own products."""

import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import fedmeld as fm

pytestmark = pytest.mark.slow

SEEDS = itertools.count()


def best(matrix, rank):
    u, values, vt = np.linalg.svd(np.asarray(matrix, float), full_matrices=False)
    return u[:, :rank] * values[:rank] @ vt[:rank]


def products(net):
    layers = {name: layer for name, layer in net.named_modules() if hasattr(layer, "get_delta_weight")}
    return {name: layer.get_delta_weight("default").detach().double().numpy() for name, layer in layers.items()}


def tiny_distilbert(**config):
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "dim": 128, "hidden_dim": 32, "n_layers": 2, "n_heads": 2, "max_position_embeddings": 8}
    return DistilBertForSequenceClassification(DistilBertConfig(**sizes, **config))


def adapted(net, **config):
    from peft import LoraConfig, get_peft_model

    config = {"r": 4, "lora_alpha": 16, "target_modules": ["q_lin", "v_lin", "word_embeddings"]} | config
    return get_peft_model(net, LoraConfig(task_type="SEQ_CLS", **config))


def tune_at_three_sites(net, batches, rank, folder, lr=0.003):
    """For each round: the largest relative distance from the best cut, and an upload's size over the adapter's."""
    net.save_pretrained(folder, save_embedding_layers=False)
    server, size = fm.Server(net), (folder / "adapter_model.safetensors").stat().st_size
    for _ in range(3):
        uploads, formed, weights = [], [], [1, 2, 3]
        for site, weight in enumerate(weights):
            net.load_state_dict(server.model)
            told = server.instructions(str(site))
            update = fm.Client(str(site)).fit(net, batches[site], told, optimizer="adam", lr=lr, weight=weight)
            uploads.append(bytes(update))
            formed.append(products(net))
        assert server.step(uploads).accepted == ["0", "1", "2"]
        net.load_state_dict(server.model)
        errors = []
        for name, merged in products(net).items():
            expected = best(np.average([own[name] for own in formed], axis=0, weights=weights), rank)
            errors.append(np.linalg.norm(merged - expected) / np.linalg.norm(expected))
        yield max(errors), max(map(len, uploads)) / size


def test_distilbert_is_tuned_at_three_sites(tmp_path):
    net, tokens = adapted(tiny_distilbert()), torch.randint(50, (3, 2, 4, 8))
    batches = [[{"input_ids": ids, "labels": ids[:, 0] % 2} for ids in site] for site in tokens]
    for error, upload in tune_at_three_sites(net, batches, 4, tmp_path):
        assert error < 1e-5
        assert 0.9 < upload < 1.1


def tuned(**config):
    net = adapted(tiny_distilbert(**config.pop("model", {})), **{"target_modules": ["q_lin"]} | config)
    torch.manual_seed(next(SEEDS))
    for parameter in net.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter) * parameter.requires_grad
    return net


@pytest.mark.parametrize("way", ["aggregate", "modules", "folders to a module", "modules to a folder"])
def test_peft_models_of_other_scalings_merge_into_the_global_one(way, tmp_path):
    from peft import set_peft_model_state_dict

    own, sites = (
        tuned(),
        [tuned(lora_alpha=4), tuned(use_rslora=True), tuned(alpha_pattern={r"1\.attention\.q_lin": 2})],
    )
    for k, net in enumerate([*sites, own]):
        net.save_pretrained(tmp_path / str(k))
    expected = {name: best(np.median([products(net)[name] for net in sites], axis=0), 4) for name in products(own)}
    if way == "aggregate":
        own.load_state_dict(fm.aggregate(sites, "median", base=own))
    elif way == "modules to a folder":
        server = fm.Server(tmp_path / "3", "median")
        assert not server.step(sites).rejected
        set_peft_model_state_dict(own, {name: torch.from_numpy(array) for name, array in server.model.items()})
    else:
        server = fm.Server(own, "median")
        assert not server.step(sites if way == "modules" else [tmp_path / str(k) for k in range(3)]).rejected
        own.load_state_dict(server.model)
    for name, merged in products(own).items():
        assert_allclose(merged, expected[name], atol=1e-6)


def test_peft_models_say_what_they_were_made_for():
    def named(name, labels="ab", weights=1.0, **config):
        net = tuned(model={"id2label": dict(enumerate(labels))}, **config)
        net.peft_config["default"].base_model_name_or_path = name
        net.distilbert.transformer.layer[0].attention.q_lin.base_layer.weight.data *= weights
        return net

    sites = {
        "copy": named("/data/my-copy"),
        "other": named("acme/large", weights=2),
        "swapped": named("acme/small", "ba"),
    }
    report = fm.Server(named("acme/small")).step([bytes(fm.Update(net, client=name)) for name, net in sites.items()])
    assert report.accepted == ["copy"]
    assert "base model" in report.rejected["other"]
    assert "label order" in report.rejected["swapped"]
    with pytest.raises(fm.ModelError, match="use_dora"):
        fm.Server(tuned(use_dora=True))


def test_the_simulator_merges_products(tmp_path):
    from peft import LoraConfig, get_peft_model

    def train(net, features, labels):
        optimizer = torch.optim.SGD([parameter for parameter in net.parameters() if parameter.requires_grad], 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(net(features), labels).backward()
            optimizer.step()
        sent.append(products(net)["base_model.model.0"])

    sent, net = [], torch.nn.Sequential(torch.nn.Linear(64, 10))
    net = get_peft_model(net, LoraConfig(r=2, lora_alpha=4, target_modules=["0"]))
    fm.simulate("digits", model=net, train=train, strategy="median", clients=3, rounds=2, checkpoints=tmp_path)
    net.load_state_dict(fm.Server.load(tmp_path, checkpoints=None).model)
    assert_allclose(products(net)["base_model.model.0"], best(np.median(sent[3:6], axis=0), 2), atol=1e-6)


def test_keras_and_flax_layers_merge_as_they_compute(monkeypatch, rng):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    keras, nnx = pytest.importorskip("keras"), pytest.importorskip("flax.nnx")
    layer, kernels, models = keras.layers.Dense(6, use_bias=False, kernel_initializer="zeros"), [], []
    layer.build((1, 6))
    layer.enable_lora(2)
    for _ in range(3):
        for factor in layer.trainable_weights:
            factor.assign(rng.normal(size=factor.shape))
        models.append({weight.path: weight.numpy().copy() for weight in layer.weights})
        kernels.append(np.array(layer.kernel))
    layer.set_weights(list(fm.aggregate(models).values()))
    assert_allclose(layer.kernel, best(np.mean(kernels, axis=0), 2), atol=1e-5)

    start = nnx.initializers.normal(1)
    nets = [nnx.LoRA(6, 2, 6, b_initializer=start, rngs=nnx.Rngs(seed)) for seed in range(3)]
    expected = best(np.mean([net(np.eye(6)) for net in nets], axis=0), 2)
    nnx.update(nets[0], fm.aggregate([nnx.to_pure_dict(nnx.state(net)) for net in nets]))
    assert_allclose(nets[0](np.eye(6)), expected, atol=1e-5)
