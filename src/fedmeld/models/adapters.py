"""Recognising LoRA's factors among a model's tensors, and the facts that give an adapter its meaning."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from hashlib import sha256
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from fedmeld.errors import ModelError
from fedmeld.models.containers import Flat, positions
from fedmeld.models.naming import plain_names
from fedmeld.models.tensors import FLOAT64, Array, Remote, Tensor, chunks, read_range, read_whole

type Shape = tuple[int, ...]
type Facts = Mapping[str, str]
type Rank = int | Literal["exact"] | None
"""A rank to cut each product to, or as high a rank as it needs, or None for the clients' own."""

PREFIX = "base_model.model."
SCALING, BASE_MODEL, BASE_WEIGHTS, VARIANT = "scaling", "base model", "base weights", "variant"
LABELS, VOCABULARY, ADDED_TOKENS, START = "label order", "vocabulary", "added tokens", "init_lora_weights"

# As PEFT, loralib, torchtune, Keras, Flax, MLX, diffusers and kohya spell it.
_FACTOR_B = re.compile(r"(.*lora(?:_embeddings?|_kernel|_linear_layer)?[._])(B|b|up)((?:[./:].+)?)(?<!bias)", re.I)
_PARTNERS = {"b": "a", "B": "A", "up": "down", "Up": "Down", "UP": "DOWN"}
_LAYER = re.compile(r"(.*)lora(?:_embeddings?|_kernel|_linear_layer)?[._](?:[ab]|up|down)(?:[./:]|$)", re.I)
# What DoRA, AdaLoRA and LoCon put beside the factors.
_THIRD_FACTOR = re.compile(r"(.*?)[./](?:lora_magnitude_vector|magnitude|dora_scale|lora_E|lora_mid)(?:[./].*)?")
_LYCORIS = re.compile(r"(hada|lokr)_w[12]")
_ADAPTER_NAME = re.compile(
    r"(\.lora_(?:embedding_)?[AB])\.(?!weight$|bias$)[^.]+|\.modules_to_save\.[^.]+|\.base_layer"
)

# Settings that leave an adapter a plain sum of scaled products. Any other must be off, so that a
# variant which PEFT adds later is refused rather than merged wrongly.
_PLAIN = frozenset({
    "peft_type", "peft_version", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "init_lora_weights",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "inference_mode", "auto_mapping",
    "megatron_core", "qalora_group_size", "eva_config", "loftq_config", "runtime_config", "base_model_name_or_path",
    "revision", "task_type", "lora_dropout", "modules_to_save", "bias", "lora_bias", "fan_in_fan_out",
    "trainable_token_indices", "layer_replication", "ensure_weight_tying",
})  # fmt: skip
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""The other values of `init_lora_weights` also change the frozen weights."""


# Names


@lru_cache(maxsize=16)
def factor_pairs(names: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    """The names of B and A, for each product."""
    known, matches = set(names), (_FACTOR_B.fullmatch(name) for name in names if "lora" in name.lower())
    pairs = ((match[0], f"{match[1]}{_PARTNERS.get(match[2])}{match[3]}") for match in matches if match)
    others = ((name, name) for name in filter(_LYCORIS.search, names))  # listed so that a round refuses them
    return (*(pair for pair in pairs if pair[1] in known), *others)


def possible_pairs(model: Flat) -> tuple[tuple[str, str], ...]:
    """As `factor_pairs`, but also the neighbours in a list without names that look like a B and an A."""
    names, tensors = model.names, model.tensors
    if plain_names(names) != positions(len(names)):
        return factor_pairs(names)
    places = _thin_neighbours(tuple(tensor.shape for tensor in tensors))
    # An ordinary bottleneck has such shapes too, but it does not start at zero, nor make up most of a model.
    if len(places) < 2 or 4 * len(places) <= len(names):
        places = tuple(k for k in places if _is_zero(tensors[k]) != _is_zero(tensors[k + 1]))
    return tuple((names[k + 1], names[k]) for k in places)


@lru_cache(maxsize=16)
def _thin_neighbours(shapes: tuple[Shape, ...]) -> tuple[int, ...]:
    """Of rank two or more, since a bias is often kept as one row or column of zeros."""
    found: list[int] = []
    for place, (a, b) in enumerate(pairwise(shapes)):
        if len(a) == len(b) == 2 and place - 1 not in found[-1:]:
            upright = a[0] == b[1] and 4 < 4 * a[0] <= min(a[1], b[0])
            found += [place] if upright or (a[1] == b[0] and 8 < 8 * a[1] <= min(a[0], b[1])) else []
    return tuple(found)


def _is_zero(tensor: Tensor) -> bool:
    return not any(values.any() for values in chunks(tensor))


def saved_name(name: str) -> str:
    """A PEFT tensor's name without the adapter's own name or PEFT's wrappers, so that a module pairs with its files."""
    return _ADAPTER_NAME.sub(lambda match: match[1] or "", name)


def layer_of(name: str) -> str:
    """The base model's layer that a factor adapts."""
    return _layer(match[1] if (match := _LAYER.match(name)) else name)


def _layer(path: str) -> str:
    return plain_names.__wrapped__((path,))[0].rstrip("./_").rpartition(PREFIX)[2]


# Shapes


class Pair(NamedTuple):
    """Where a product's tensors are in a model, and how they lie."""

    layer: str
    b: int
    a: int
    alpha: int | None
    """kohya keeps `lora_alpha` as a tensor."""
    b_shape: Shape
    a_shape: Shape
    transposed: bool
    """Whether the layer computes x·A·B, as in Keras and Flax."""
    starts_from_b: bool
    """Whether B is the random factor and A starts at zero, as in PEFT's embeddings."""

    @property
    def sides(self) -> tuple[int, int]:
        """The product's rows and columns."""
        if self.transposed:
            return self.b_shape[1], math.prod(self.a_shape[:-1])
        return self.b_shape[0], math.prod(self.a_shape[1:])

    def rank_of(self, a: Tensor) -> int:
        return a.shape[-1 if self.transposed else 0]

    def matrix(self, factor: Tensor) -> Array:
        """B as rows × rank, or A as rank × columns, in float64."""
        values = read_whole(factor).astype(FLOAT64)
        return values.reshape(-1, values.shape[-1]).T if self.transposed else values.reshape(len(values), -1)

    def tensors(self, b: Array, a: Array) -> tuple[Array, Array]:
        """The reverse of `matrix`, at any rank."""
        if self.transposed:
            return b.T, a.T.reshape(*self.a_shape[:-1], len(a))
        return b.reshape(*b.shape, *self.b_shape[2:]), a.reshape(len(a), *self.a_shape[1:])


def described(pairs: Sequence[tuple[str, str]], places: Mapping[str, int], shapes: Sequence[Shape]) -> list[Pair]:
    """Raises unless each pair adds a plain product to its layer."""
    thirds = {_layer(match[1]): match[0] for match in map(_THIRD_FACTOR.fullmatch, places) if match}
    found = []
    for b, a in pairs:
        if _LYCORIS.search(b):
            raise not_a_product(f"tensor {b!r:.120} belongs to LoHa or LoKr")
        if not (match := _FACTOR_B.fullmatch(b)):
            raise ModelError(
                f"tensors {a} and {b} of the list look like LoRA's factors, which merge wrongly as ordinary tensors. "
                "If they are, give the model with its names: a dict, or in Flower an ArrayRecord. If they are not, "
                f"pass trained={sorted(places[name] for pair in pairs for name in pair)}"
            )
        layer, b_shape, a_shape = layer_of(b), shapes[places[b]], shapes[places[a]]
        if layer in thirds or re.search(r"(^|\.)experts(\.base_layer)*$", layer):
            raise not_a_product(f"tensor {thirds.get(layer, b)!r:.120} belongs to DoRA or another variant of LoRA")
        alpha = places.get(match[1].rpartition("lora")[0] + "alpha")
        alpha = alpha if alpha is not None and math.prod(shapes[alpha]) == 1 else None
        transposed = is_transposed(b, b_shape, a_shape)
        found.append(Pair(layer, places[b], places[a], alpha, b_shape, a_shape, transposed, "embedding_B" in b))
    return found


def is_transposed(name: str, b: Shape, a: Shape) -> bool:
    """Where a square layer's shapes fit both ways, the name tells, or else which way has the lower rank."""
    usable = len(a) >= 2 and 0 not in a + b
    upright = usable and b[1:] == (a[0], *[1] * (len(a) - 2)) and not re.search(r"kernel|embeddings_b", name)
    transposed = usable and len(b) == 2 and b[0] == a[-1] and not re.search(r"\.weight$|embedding_B", name)
    if not upright and not transposed:
        raise not_a_product(f"the factors of {layer_of(name)!r:.100} have shapes {b} and {a}, which do not multiply")
    return transposed and (not upright or a[-1] < a[0] or (a[-1] == a[0] and "lora_b" in name))


def not_a_product(cause: str) -> ModelError:
    return ModelError(
        f"{cause}, so the adapter is not a sum of products B·A. Merge it into its model first, freeze one factor, "
        "or name the factors in trained= to average them apart"
    )


class Scaled(Remote):
    """A tensor times a number, as it is read."""

    def __init__(self, tensor: Tensor, ratio: float) -> None:
        self.tensor, self.ratio, self.shape, self.dtype = tensor, ratio, tensor.shape, FLOAT64

    def read(self, start: int, stop: int) -> Array:
        with np.errstate(all="ignore"):
            return read_range(self.tensor, start, stop).astype(FLOAT64) * self.ratio


class Padded(Remote):
    """A factor with zeros up to a higher rank, so that adapters of different ranks have one layout."""

    def __init__(self, tensor: Tensor, shape: Shape) -> None:
        self.tensor, self.shape, self.dtype = tensor, shape, tensor.dtype

    def read(self, start: int, stop: int) -> Array:
        (count, *inner), width = self.tensor.shape, math.prod(self.shape[1:])
        first, last = start // width, -(-stop // width)
        low, high = min(first, count), min(last, count)
        rows = np.zeros((last - first, *self.shape[1:]), self.dtype)
        held = read_range(self.tensor, low * math.prod(inner), high * math.prod(inner))
        rows[: high - low, *map(slice, inner)] = held.reshape(high - low, *inner)
        return rows.reshape(-1)[start - first * width : stop - first * width]


# Facts


def about(model: Flat) -> tuple[tuple[str, str], ...]:
    """What gives the model's tensors their meaning, by topic: from its files, or from a PEFT module."""
    if model.module is None or not factor_pairs(model.names):
        return model.about
    tensors = dict(zip(model.names, model.tensors, strict=True))
    facts, scalings, digest = dict[str, str](), {}, sha256()
    for path, module in model.module.named_modules():
        adapters = module.active_adapters if isinstance(getattr(module, "scaling", None), dict) else ()
        if adapter := next((name for name in adapters if name in module.scaling), None):
            scalings[_layer(f"{path}.")] = float(module.scaling[adapter])
            if (weight := tensors.get(f"{path}.base_layer.weight")) is not None:
                digest.update(read_range(weight, 0, min(math.prod(weight.shape), 64)).tobytes())
                facts[BASE_WEIGHTS] = digest.hexdigest()[:16]
            if len(scalings) == 1:
                facts |= _module_facts(model.module, adapter)
    return tuple(sorted((facts | {SCALING: scaling_text(scalings)}).items())) if scalings else model.about


def _module_facts(net: Any, adapter: str) -> Facts:
    owner = next((module for module in net.modules() if adapter in getattr(module, "peft_config", ())), None)
    if owner is None:
        return {}
    labels = getattr(getattr(owner, "config", None), "id2label", None)
    return config_facts(owner.peft_config[adapter].to_dict(), labels)


def config_facts(config: Mapping[str, Any], labels: object) -> dict[str, str]:
    """From a PEFT config, and the `id2label` of the model's own."""
    start = config.get("init_lora_weights", True)
    facts = {
        BASE_MODEL: str(config.get("base_model_name_or_path") or ""),
        VARIANT: next((key for key, value in config.items() if value and key not in _PLAIN), ""),
        START: "plain" if start in PLAIN_STARTS else f"{start} at r={config.get('r')}, α={config.get('lora_alpha')}",
    }
    for key in ("trainable_token_indices", "layer_replication"):
        facts[key] = json.dumps(config.get(key) or None, sort_keys=True)
    if isinstance(labels, Mapping):
        ordered = [str(labels[key]).casefold() for key in sorted(labels, key=lambda key: str(key).zfill(20))]
        if ordered != [f"label_{place}" for place in range(len(ordered))]:  # the default names say nothing
            text = ", ".join(ordered)
            facts[LABELS] = (
                text if len(text) < 200 else f"{text:.40}... ({sha256(ascii(text).encode()).hexdigest():.16})"
            )
    return {topic: text for topic, text in facts.items() if text}


def scaling_text(scalings: Mapping[str, float]) -> str:
    """The usual scaling under the name "", and each layer that has another."""
    [(usual, _)] = Counter(scalings.values()).most_common(1)
    return json.dumps(
        {"": usual} | {layer: value for layer, value in scalings.items() if value != usual}, sort_keys=True
    )


def scalings_of(facts: Facts, layers: Sequence[str]) -> list[float]:
    """What each layer's B·A is multiplied by. It is one where nothing says."""
    try:
        stated = json.loads(facts.get(SCALING, '{"": 1}'))
        return [float(stated.get(layer, stated[""])) for layer in layers]
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise ModelError("its scaling cannot be read") from None
