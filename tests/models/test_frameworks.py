"""Models that Keras, Flax and Haiku really made: their statistics are found, and results load back."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fedmeld as fm
from fedmeld.models.containers import flatten
from fedmeld.strategy import Strategy

pytestmark = pytest.mark.slow
X = np.random.default_rng(0).normal(size=(16, 4)).astype("f4")


def named(model, role, strategy="momentum", **declared):
    layout = fm.Server(model, strategy, **declared).layout
    return {name for index, name in enumerate(layout.names) if layout.role(index) == role}


def local(model, layers):
    return Strategy(f"personal({layers!r})").local_tensors(flatten(model))


@pytest.fixture(scope="module")
def keras():
    os.environ.setdefault("KERAS_BACKEND", "jax")
    return pytest.importorskip("keras")


def sequential(keras, *layers):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1)])


def places(model, *endings):
    return {str(k) for k, variable in enumerate(model.weights) if variable.path.endswith(endings)}


def used(model):
    """With the statistics of one batch, and weights moved as one step of Adam moves them."""
    model(X, training=True)
    for seed, variable in enumerate(model.trainable_weights):
        variable.assign_add(np.random.default_rng(seed).choice([-1e-3, 1e-3], variable.shape).astype("f4"))
    return model


def pretrained(model):
    rng = np.random.default_rng(1)
    for variable in model.weights:
        positive = variable.name in ("gamma", "scale", "moving_variance")
        variable.assign(rng.uniform(0.02, 3, variable.shape) if positive else rng.normal(size=variable.shape))
    return model


STACKS = {
    "plain": lambda k: [k.Dense(8), k.BatchNormalization()],
    "no bias": lambda k: [k.Dense(8, use_bias=False), k.BatchNormalization()],
    "no scale": lambda k: [k.Dense(8), k.BatchNormalization(scale=False)],
    "no scale or bias": lambda k: [k.Dense(8, use_bias=False), k.BatchNormalization(scale=False)],
    "no centre": lambda k: [k.Dense(8), k.BatchNormalization(center=False)],
    "no centre or bias": lambda k: [k.Dense(8, use_bias=False), k.BatchNormalization(center=False)],
    "no scale or centre": lambda k: [k.Dense(8), k.BatchNormalization(center=False, scale=False)],
    "after relu": lambda k: [k.Dense(8, "relu"), k.BatchNormalization()],
    "first": lambda k: [k.BatchNormalization(), k.Dense(8)],
    "then prelu": lambda k: [k.Dense(8), k.BatchNormalization(), k.PReLU()],
    "then layer norm": lambda k: [k.Dense(8), k.BatchNormalization(), k.LayerNormalization()],
    "after layer norm": lambda k: [k.Dense(8), k.LayerNormalization(), k.BatchNormalization()],
    "twice": lambda k: [k.Dense(8), k.BatchNormalization(), k.BatchNormalization()],
    "layer norm": lambda k: [k.Dense(8), k.LayerNormalization()],
    "two layer norms": lambda k: [k.Dense(8), k.LayerNormalization(), k.LayerNormalization()],
    "rms norm": lambda k: [k.Dense(8, use_bias=False), k.RMSNormalization()],
    "lstm": lambda k: [k.Reshape((2, 2)), k.LSTM(8, unroll=True), k.LayerNormalization()],
}


@pytest.mark.parametrize("stack", STACKS)
def test_keras_weights_in_a_list_have_the_roles_that_keras_gives_them(keras, stack):
    model = sequential(keras, *STACKS[stack](keras.layers))
    for stage in (lambda model: model, used, pretrained):
        weights = stage(model).get_weights()
        assert named(weights, "statistic") == places(model, "moving_mean", "moving_variance")
        assert fm.Server(weights).layout.roles.variances == places(model, "moving_variance")


def test_a_client_refuses_to_train_a_keras_model_as_if_it_were_torchs(keras):
    with pytest.raises(fm.InvalidValueError, match="its own fit"):
        fm.Client().fit(sequential(keras, keras.layers.Dense(8)), [(np.ones((2, 3)), np.ones(2))])


def test_a_bias_and_rms_norm_are_refused_only_where_the_reading_matters(keras):
    weights = sequential(keras, keras.layers.Dense(8), keras.layers.RMSNormalization()).get_weights()
    assert not named(weights, "statistic", "krum") | named(weights, "statistic", trained=[2])
    assert named(weights, "statistic", buffers=[1, 2]) == {"1", "2"}
    with pytest.raises(fm.StrategyError, match=r"'2'.*buffers=.*trained="):
        fm.Server(weights, "adam")


def rich(keras):
    k = keras.layers
    scaler = k.Normalization()
    spectral = k.SpectralNormalization(k.Dense(8))
    scaler.adapt(X)
    return sequential(keras, scaler, k.Dense(8, trainable=False), k.BatchNormalization(), k.Dropout(0.1), spectral)


def test_a_keras_model_says_what_its_variables_are(keras):
    model = rich(keras)
    statistics = places(model, "mean", "variance", "vector_u")
    assert (named(model, "statistic"), named(model, "frozen")) == (statistics, {"3", "4"})
    assert local(model, 1) == {str(len(model.weights) - k) for k in (1, 2)}
    assert local(model, "norm") == {"0", "1", "2", "5", "6", "7", "8"}
    by_path = {variable.path: variable.numpy() for variable in model.weights}
    assert named(by_path, "statistic") == {model.weights[int(place)].path for place in statistics}


def test_keras_models_merge_into_weights_that_load(keras):
    start, sites = rich(keras), [rich(keras), rich(keras)]
    for site, scale in zip(sites, (1, 9), strict=True):
        site(X * scale, training=True)
    start.set_weights(fm.aggregate(sites, "sgd(lr=3)", base=start))
    assert_allclose(start.weights[8], np.mean([site.weights[8] for site in sites], axis=0), rtol=1e-6)
    assert np.isfinite(start(X)).all()


@pytest.mark.parametrize("separator", "/.")
def test_the_names_in_a_keras_file(keras, tmp_path, separator):
    import h5py

    k = keras.layers
    bare = k.BatchNormalization(center=False, scale=False)
    model = sequential(keras, *rich(keras).layers[:-1], k.LayerNormalization(), bare)
    model.save_weights(tmp_path / "m.weights.h5")
    with h5py.File(tmp_path / "m.weights.h5") as file:
        file.visit((paths := []).append)
        saved = {p.replace("/", separator): file[p][()] for p in paths if isinstance(file[p], h5py.Dataset)}
    expected = {"normalization": "01", "batch_normalization": "23", "batch_normalization_1": "01"}
    expected["spectral_normalization"] = "1"
    assert saved[separator.join(["layers", "spectral_normalization", "vars", "1"])].shape == (1, 8)
    assert named(saved, "statistic") == {
        separator.join(["layers", layer, "vars", place]) for layer, found in expected.items() for place in found
    }


def test_keras_on_torch_is_a_module_whose_statistics_are_not_frozen(keras, python):
    script = """
import keras, numpy as np, fedmeld as fm
k = keras.layers
model = keras.Sequential([keras.Input((4,)), k.Dense(3), k.BatchNormalization(), k.Dropout(0.1), k.Dense(1)])
server = fm.Server(model, "personal(1), sgd(lr=3)")
model(np.arange(8.0).reshape(2, 4), training=True)
trained = model.weights[5].numpy().copy()
server.step([model])
model.load_state_dict(server.model)
print(np.allclose(model.weights[5].numpy(), trained), *sorted({n.partition("/")[2] for n in server.layout.roles.local}))
"""
    assert python(script, KERAS_BACKEND="torch") == "True dense_1/bias dense_1/kernel"


@pytest.fixture(scope="module")
def jax():
    return pytest.importorskip("jax")


def linen_model():
    from flax import linen

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.BatchNorm(use_running_average=False, momentum=0.1)(linen.Dense(8)(x))
            return linen.Dense(2)(x)

    return Net()


def test_linen_variables(jax):
    net = linen_model()
    start = net.init(jax.random.key(0), X)
    sites = [start | net.apply(start, X * scale, mutable="batch_stats")[1] for scale in (0.1, 0.2)]
    merged = fm.aggregate([jax.tree.map(np.array, site) for site in sites], "sgd(lr=3)", base=start)
    variances = [site["batch_stats"]["BatchNorm_0"]["var"] for site in sites]
    assert_allclose(merged["batch_stats"]["BatchNorm_0"]["var"], np.mean(variances, axis=0), rtol=1e-6)
    assert np.isfinite(net.apply(merged, X, mutable="batch_stats")[0]).all()
    for tree in (start, jax.tree.map(np.array, start)):
        assert local(tree, 1) == {"params.Dense_1.kernel", "params.Dense_1.bias"}
        assert local(tree, "norm") == {name for name in flatten(tree).names if "BatchNorm" in name}
    for tree in (start, *sites):
        with pytest.raises(fm.StrategyError, match="buffers="):
            fm.Server(jax.tree.leaves(tree), "momentum")


def test_jax_arrays_keep_bfloat16(jax):
    models = [{"w": jax.numpy.full(3, value, "bfloat16")} for value in (1, 2)]
    assert_array_equal(fm.aggregate(models)["w"], jax.numpy.full(3, 1.5, "bfloat16"), strict=True)


def test_one_jax_array_of_zeros_in_two_places_is_no_tie(jax):
    zeros = jax.numpy.zeros(3, "bfloat16")
    assert not named({"a": {"bias": zeros}, "b": {"bias": zeros}}, "tied")


def nnx_model():
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.hidden, self.bn = nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, momentum=0.1, rngs=rngs)
            self.drop, self.head = nnx.Dropout(0.1, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)
            self.seen = nnx.Variable(np.zeros(2, "f4"))

        def __call__(self, x):
            return self.head(self.drop(self.bn(self.hidden(x))))

    return Net(nnx.Rngs(0))


@pytest.mark.parametrize("form", ["module", "state", "pure"])
def test_nnx_with_its_random_streams(jax, tmp_path, form):
    from flax import nnx

    given = {"module": lambda m: m, "state": nnx.state, "pure": lambda m: nnx.to_pure_dict(nnx.state(m))}[form]
    net, sites = nnx_model(), [nnx_model(), nnx_model()]
    for site, scale in zip(sites, (0.1, 0.2), strict=True):
        site(X * scale)
    assert named(given(net), "statistic") == {"bn.mean", "bn.var"} | (set() if form == "pure" else {"seen"})
    with fm.Server(given(net), "sgd(lr=3)", checkpoints=tmp_path) as server:
        server.step([bytes(fm.Update(given(sites[0]))), given(sites[1])])
    for merged in (fm.Server.load(tmp_path, checkpoints=None).model, fm.aggregate(map(given, sites))):
        nnx.update(net, merged)
        assert_allclose(net.bn.var[...], (sites[0].bn.var[...] + sites[1].bn.var[...]) / 2, rtol=1e-6)
        assert (net.drop.rngs.key[...], net.drop.rngs.count[...]) == (sites[0].drop.rngs.key[...], 1)
        assert np.isfinite(net(X)).all()
    assert local(given(net), "norm") == {"bn.mean", "bn.var", "bn.scale", "bn.bias"}
    with pytest.raises(fm.StrategyError, match="alphabetical"):
        local(given(net), 1)
    with pytest.raises(fm.StrategyError, match="buffers="):
        fm.Server(jax.tree.leaves(nnx.state(sites[0], nnx.Any(nnx.Param, nnx.BatchStat))), "momentum")


def test_haiku_params_and_state(jax):
    hk = pytest.importorskip("haiku")

    @hk.transform_with_state
    def net(x):
        return hk.Linear(2)(hk.SpectralNorm()(hk.BatchNorm(True, True, 0.9)(hk.Linear(8)(x), is_training=True)))

    params, state = start = net.init(jax.random.key(0), X)
    sites = [jax.tree.map(np.array, (params, net.apply(params, state, None, X * k)[1])) for k in (0.1, 0.2)]
    floats = {name for name in flatten(start).names if name.startswith("1.") and not name.endswith("counter")}
    assert named(start, "statistic") == floats
    assert fm.Server(start).layout.roles.variances == {name for name in floats if "var_ema" in name}
    merged = fm.aggregate(sites, "sgd(lr=3)", base=start)
    averages = [model[1]["batch_norm/~/var_ema"]["average"] for model in (merged, *sites)]
    assert_allclose(averages[0], np.mean(averages[1:], axis=0), rtol=1e-6)
    assert np.isfinite(net.apply(*merged, None, X)[0]).all()
    assert local(start, 1) == {"0.linear.w", "0.linear.b"}  # the outer call makes its layer first
    with pytest.raises(fm.StrategyError, match="alphabetical"):
        local(merged, 1)
    for tree in (start, merged):
        assert local(tree, "norm") == {name for name in flatten(tree).names if "batch_norm" in name}
    assert fm.Server(jax.tree.leaves(start)).layout.roles.variances == {"9", "11"}
