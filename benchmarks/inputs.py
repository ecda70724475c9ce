"""The clients' models that the suites merge."""

import numpy as np


def clients(count, size, centre=0.0):
    """One float32 row at a time: `centre` plus noise at each client's own scale. The last fifth share a push."""
    rng = np.random.default_rng(0)
    noise = 0.01 * rng.standard_normal(size + 101 * count, np.float32)  # each row is another window of it
    for row, scale in enumerate(rng.uniform(0.8, 1.2, count).tolist()):
        values = scale * noise[101 * row : 101 * row + size]
        values += centre
        if row >= count - count // 5:
            values += 0.03
        yield values


def matrix(count, size, dtype=np.float32):
    rows = np.empty((count, size), dtype)
    for out, values in zip(rows, clients(count, size), strict=True):
        out[:] = values
    return rows


def resnet50():
    """The 320 tensors of timm's trained ResNet-50, as arrays."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))


def floats_in(model):
    return sum(tensor.size for tensor in model.values() if tensor.dtype.kind == "f")


def perturbed(model, count):
    """That many clients' versions of a model, each tensor in memory of its own."""
    for delta in clients(count, floats_in(model)):
        version, start = {}, 0
        for name, tensor in model.items():
            if tensor.dtype.kind == "f":
                version[name] = tensor + delta[start : (start := start + tensor.size)].reshape(tensor.shape)
            else:
                version[name] = tensor.copy()
        yield version
