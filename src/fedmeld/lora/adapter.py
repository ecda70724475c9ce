"""One client's adapter: a pair of factors for each module, and any whole tensors saved with them."""

import math
import re
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedmeld.errors import ModelError
from fedmeld.files.folders import ADAPTER_CONFIG, read_json
from fedmeld.lora.config import check_plain, scalings
from fedmeld.models.containers import Flat
from fedmeld.models.tensors import FLOAT32, FLOAT64, Array, Tensor, is_floating, read_whole

MOST_RANK = 4096
PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.{1,256})\.lora_(?:([AB])\.weight|embedding_([AB]))")
_BIAS = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_B\.bias")


class Site(NamedTuple):
    """What all adapters must agree on about a module: all but the rank."""

    outputs: tuple[int, ...]
    """B's shape without its second axis."""
    inputs: tuple[int, ...]
    """A's shape without its first."""
    embedding: bool

    @property
    def sides(self) -> tuple[int, int]:
        return math.prod(self.outputs), math.prod(self.inputs)

    def tensors(self, module: str, b: Array, a: Array) -> dict[str, Array]:
        """Two matrices under PEFT's names and shapes."""
        ending = "lora_embedding_{}" if self.embedding else "lora_{}.weight"
        return {
            f"{PREFIX}{module}.{ending.format('A')}": a.reshape(len(a), *self.inputs),
            f"{PREFIX}{module}.{ending.format('B')}": b.reshape(*b.shape, *self.outputs[1:]),
        }


class Product(NamedTuple):
    b: Tensor
    a: Tensor
    scaling: float
    site: Site

    def factors(self) -> tuple[Array, Array]:
        """Two float64 matrices with this product, of which the second has orthonormal rows.

        Huge factors that cancel would hide a payload from a Gram matrix. In this form nothing can
        cancel, and both measuring and merging use it.
        """
        rank = self.a.shape[0]
        b, a = (read_whole(factor).astype(FLOAT64) for factor in (self.b, self.a))
        basis, triangle = np.linalg.qr(a.reshape(rank, -1).T)
        return b.reshape(-1, rank) @ (self.scaling * triangle.T), basis.T


class Adapter(NamedTuple):
    config: dict[str, Any]
    products: dict[str, Product]
    others: dict[str, Tensor]
    """Such as a classifier. They are named as if no module were wrapped, since clients may wrap different ones."""


def saved_name(name: str, wrapped: Container[str]) -> str:
    """PEFT's name for one of the `others`, in an adapter that targets these modules."""
    owner, _, leaf = name.rpartition(".")
    return f"{owner}.base_layer.{leaf}" if owner.removeprefix(PREFIX) in wrapped else name


def read_adapter(folder: Path, flat: Flat) -> Adapter:
    config = read_json(folder, ADAPTER_CONFIG)
    check_plain(config)
    pairs: dict[tuple[str, bool], dict[str, Tensor]] = {}
    others = {}
    for name, tensor in zip(flat.names, flat.tensors, strict=True):
        if match := _FACTOR.fullmatch(name):
            pairs.setdefault((match[1], bool(match[3])), {})[match[2] or match[3]] = tensor
        elif ".lora_" in name and not _BIAS.fullmatch(name):
            raise ModelError(f"tensor {name!r:.120} is not a plain LoRA factor")
        else:
            others[name.replace(".base_layer.", ".")] = tensor
    if not pairs:
        raise ModelError("it holds no LoRA factors")
    sites = {module: _site(module, pair, embedding) for (module, embedding), pair in pairs.items()}
    if len(sites) < len(pairs):
        raise ModelError("a module has the factors of both an embedding and a layer")
    scales = scalings(config, {module: pair["A"].shape[0] for (module, _), pair in pairs.items()})
    for name, tensor in others.items():
        if match := _BIAS.fullmatch(name):  # PEFT scales it with the product
            if match[1] not in sites or tensor.shape != sites[match[1]].outputs[:1]:
                raise ModelError(f"tensor {name!r:.120} fits no factor B")
            scaled = read_whole(tensor).astype(FLOAT64) * scales[match[1]]
            others[name] = scaled.astype(FLOAT64 if tensor.dtype == FLOAT64 else FLOAT32)
    products = {m: Product(pair["B"], pair["A"], scales[m], sites[m]) for (m, _), pair in pairs.items()}
    return Adapter(config, products, others)


def _site(module: str, pair: dict[str, Tensor], embedding: bool) -> Site:
    if len(pair) < 2:
        raise ModelError(f"{module!r:.100} has only its factor {next(iter(pair))}")
    b, a = pair["B"].shape, pair["A"].shape
    if len(a) < 2 or b[1:] != (a[0], *[1] * (len(a) - 2)) or 0 in a + b:
        raise ModelError(f"the factors of {module!r:.100} have shapes {b} and {a}, which do not multiply")
    if a[0] > MOST_RANK:
        raise ModelError(f"{module!r:.100} has rank {a[0]:,}, and the limit is {MOST_RANK:,}")
    if not all(is_floating(factor.dtype) for factor in pair.values()):
        raise ModelError(f"the factors of {module!r:.100} are not floating-point numbers")
    return Site((b[0], *b[2:]), a[1:], embedding)
