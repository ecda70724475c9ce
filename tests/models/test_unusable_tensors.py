"""Quantised tensors and freed storages are refused through every interface, whichever model has them."""

import ml_dtypes
import numpy as np
import pytest
import torch

import fedmeld as fm

pytestmark = pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
SCALE = np.ones((4, 1), "f4")


def codes(dtype, shape=(4, 4)):
    return np.full(shape, 100, dtype)


QUANTISED = {
    "int8 with a scale": lambda: {"fc.weight": codes("i1"), "fc.weight_scale": SCALE},
    "int8 alone": lambda: {"fc.weight": codes("i1")},
    "any name": lambda: {"fc.q": codes("i1"), "fc.s": SCALE},
    "flat codes": lambda: {"fc.codes": codes("u1", 16), "fc.scales": SCALE},
    "int16": lambda: {"fc": {"w": codes("i2"), "w_scale": SCALE}},
    "a list": lambda: [codes("u1"), SCALE],
    "GPTQ": lambda: {"fc.qweight": codes("i4"), "fc.scales": SCALE},
    "NumPy's FP8": lambda: {"fc.weight": codes(ml_dtypes.float8_e5m2)},
    "int4": lambda: {"fc.weight": np.ones((4, 4), ml_dtypes.int4)},
    "torch's FP8": lambda: {"fc.weight": torch.ones(4, 4).to(torch.float8_e4m3fn)},
    "torch's": lambda: {"fc.weight": torch.quantize_per_tensor(torch.ones(4, 4), 0.1, 0, torch.qint8)},
}


@pytest.mark.parametrize("kind", QUANTISED)
def test_quantised_models_are_refused(kind):
    make, plain = QUANTISED[kind], [{"fc.weight": np.full((4, 4), value, "f4")} for value in (1, 3)]
    for call in (lambda: fm.aggregate([make(), make()]), lambda: fm.Server(make())):
        with pytest.raises(fm.ModelError, match="quantised"):
            call()
    for models in ([make(), *plain], [*plain, make()]):
        with pytest.raises(fm.ModelError):
            fm.aggregate(models)
    server = fm.Server(plain[0])
    assert list(server.step([*plain, make()]).rejected) == ["2"]
    assert (server.model["fc.weight"] == 2).all()


def test_masks_indices_and_counters_are_not_codes():
    model = {
        "attn.bias": np.ones((1, 1, 4, 4), "u1"),
        "attn.mask": np.ones((4, 4), "i1"),
        "attn.relative_position_index": np.ones((4, 4), "i4"),
        "attn.count": np.ones((), "i4"),
        "attn.scale": SCALE,
    }
    np.testing.assert_equal(fm.aggregate([model]), model)


@pytest.mark.parametrize("left", [0, 400, 4000])
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t[1000:], lambda t: t[::2], lambda t: t.bfloat16()])
def test_a_freed_storage_is_never_read(view, left):
    models = [{"w": view(torch.ones(2000))} for _ in range(3)]
    models[1]["w"].untyped_storage().resize_(left // (4 // models[1]["w"].itemsize))
    with pytest.raises(fm.ModelError, match=r"'1'.*'w'.*freed"):
        fm.aggregate(models)
    assert "freed" in fm.Server(models[0]).step(models).rejected["1"]
