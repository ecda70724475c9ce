"""Keras's files, made and loaded by Keras, and HDF5 files that it would never make."""

import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

import fedmeld as fm
from fedmeld.files.formats import keras as keras_files
from fedmeld.files.models import read_model

h5py = pytest.importorskip("h5py")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")]
NAME = "layers/dense/vars/0"


@pytest.fixture(autouse=True)
def in_scratch(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def keras():
    os.environ.setdefault("KERAS_BACKEND", "torch")
    return pytest.importorskip("keras")


def network(keras, activation="relu"):
    """Each call numbers its layers further."""
    inputs = keras.Input((3,))
    hidden = keras.layers.BatchNormalization()(keras.layers.Dense(4, activation)(inputs))
    hidden = keras.layers.Dropout(0.1)(hidden) + keras.layers.Dense(4)(inputs)
    return keras.Model(inputs, keras.layers.Dense(1, dtype="bfloat16")(hidden))


def test_keras_loads_what_is_merged_from_its_files(keras, fedmeld, rng):
    nets = [network(keras) for _ in range(3)]
    for net, optimizer in zip(nets, ("adam", "sgd"), strict=False):
        net.compile(optimizer, "mse", metrics=["mae"])
        net.train_on_batch(rng.normal(size=(8, 3)), np.ones((8, 1)))
    files = ["0.keras", "1.keras", "2.weights.h5"]
    nets[0].save(files[0])
    nets[1].save("plain.keras")
    nets[2].save_weights(files[2])
    with zipfile.ZipFile("plain.keras") as source, zipfile.ZipFile(files[1], "w", zipfile.ZIP_DEFLATED) as archive:
        for name in source.namelist():
            archive.writestr(name, source.read(name))
    for output in ("out.keras", "out.weights.h5"):
        assert fedmeld("aggregate", *files, "-s", "median", "-o", output)[::2] == (0, "")
    fresh = network(keras)
    fresh.load_weights("out.weights.h5")
    for merged in (fresh, keras.saving.load_model("out.keras")):
        for result, *given in zip(merged.get_weights(), *(net.get_weights() for net in nets), strict=True):
            np.testing.assert_array_equal(result.astype("f4"), np.median(np.array(given, "f4"), axis=0))
    with h5py.File("out.weights.h5") as file:
        assert list(file) == ["layers"]


def test_a_keras_output_needs_an_architecture_that_is_agreed_and_is_no_code(keras):
    network(keras).save("relu.keras")
    network(keras, "tanh").save("tanh.keras")
    network(keras).save_weights("a.weights.h5")
    keras.Sequential([keras.Input((1,)), keras.layers.Dense(1), keras.layers.Lambda(lambda x: x)]).save("code.keras")
    for given, message in [
        (["a.weights.h5"], "architecture too.*weights.h5"),
        (["relu.keras", "tanh.keras"], "no majority.*base"),
        (["code.keras"], "code.keras.*holds code"),
        ([{"fc.weight": np.ones(2)}], "paths such as"),
    ]:
        with pytest.raises(fm.ModelError, match=message):
            fm.aggregate(given, output="out.keras")
    fm.aggregate(["a.weights.h5"], base="tanh.keras", output="out.keras")
    assert "tanh" in json.dumps(keras.saving.load_model("out.keras").get_config())


def test_an_optimiser_under_any_attribute_is_not_the_model(keras):
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.critic, self.tuner = keras.layers.Dense(2), keras.optimizers.Adam()
            self.critic.build((1, 3))
            self.tuner.build(self.critic.weights)
            self.built = True

    Gan().save_weights("a.weights.h5")
    assert [tensor.shape for tensor in read_model("a.weights.h5").values()] == [(3, 2), (2,)]


def virtual(file):
    layout = h5py.VirtualLayout((2,), "f4")
    layout[:] = h5py.VirtualSource("other.h5", "w", (2,))
    file.create_virtual_dataset(NAME, layout)


ODD = {
    "link": (lambda file: file.update({NAME: h5py.ExternalLink("other.h5", "w")}), "is a link"),
    "virtual": (virtual, "another file"),
    "external": (lambda file: file.create_dataset(NAME, (2,), "f4", external=[("other.h5", 0, 8)]), "another file"),
    "unwritten": (lambda file: file.create_dataset(NAME, (10**6, 10**6), "f4"), "never written"),
    "compressed": (lambda file: file.create_dataset(NAME, data=np.ones(9), compression="gzip"), "compressed"),
    "old": (lambda file: file.attrs.update(layer_names=["dense"]), "Keras 2"),
    "quantised": (lambda file: file.update({NAME: np.ones((2, 2), "i1"), "vars/1": np.ones(2)}), "quantised"),
}


@pytest.mark.parametrize("kind", ODD)
def test_only_numbers_that_are_in_the_file_are_read(kind):
    with h5py.File("other.h5", "w") as other, h5py.File("a.weights.h5", "w") as file:
        other["w"] = np.ones(2, "f4")
        ODD[kind][0](file)
    with pytest.raises(fm.ModelError, match=f"a.weights.h5.*{ODD[kind][1]}"):
        fm.aggregate(["a.weights.h5"])


@pytest.mark.parametrize(
    ("script", "message"), [("import os; os.abort()", "damaged"), ("while True: pass", "over 1 s")]
)
def test_a_crash_or_a_loop_in_hdf5_is_only_an_error(script, message, monkeypatch):
    fm.aggregate([{NAME: np.ones(2)}], output="a.weights.h5")
    Path("broken.py").write_text(script)
    monkeypatch.setattr(keras_files.hdf5_index, "__file__", "broken.py")
    monkeypatch.setattr(keras_files, "MOST_SECONDS", 1)
    with pytest.raises(fm.ModelError, match=message):
        read_model("a.weights.h5")
