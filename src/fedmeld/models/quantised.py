"""Recognising quantised checkpoints. Their integers are codes on each client's own scale."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fedmeld.errors import ModelError

if TYPE_CHECKING:
    from fedmeld.models.tensors import DType

_CODE = re.compile(r"float[468]_|int[1-7]$")
# As GPTQ, AWQ, bitsandbytes, HQQ, quanto, compressed-tensors and gpt-oss name their tensors.
_PACKED = re.compile(r"(^|\.)(qweight|qzeros|W_q|SCB|weight_packed|weight\.(absmax|quant_map|_data)|\w+_proj_blocks)$")
_WEIGHT = re.compile(r"(^|[./])(weight|kernel|embeddings?|vars/\d+)$")
_NUMBERED = re.compile(r"(^|[./_])\d+$")
_SCALE = re.compile(r"[._/]?(scales?(_inv)?|absmax|zero_points?)$")
_CONSTANT = re.compile(r"mask|index|indices|ids$|zero_point$")


def is_code(dtype: str, name: str = "") -> bool:
    """Whether a tensor is quantised, by its dtype's name and its own alone."""
    return bool(_CODE.search(dtype)) or (dtype in ("int8", "uint8") and name.endswith(("weight", "kernel")))


def refusal(evidence: str) -> ModelError:
    return ModelError(f"it is quantised ({evidence}), and cannot be averaged; dequantise it first, or merge adapters")


def _layer(name: str) -> str:
    return name[: max(name.rfind("."), name.rfind("/"), 0)]


def check_tensors(names: Sequence[str], shapes: Sequence[tuple[int, ...]], dtypes: Sequence["DType"]) -> None:
    """Counters, indices and masks are integers too. Codes have a weight's name or shape, or a scale beside them."""
    floats = [name for name, dtype in zip(names, dtypes, strict=True) if dtype.kind not in "iub"]
    scaled = {name[: match.start()] for name in floats if (match := _SCALE.search(name))}
    for name, shape, dtype in zip(names, shapes, dtypes, strict=True):
        packed = (dtype.kind in "iu" or name.endswith(("SCB", "absmax", "quant_map"))) and _PACKED.search(name)
        if packed or (dtype.kind in "iu" and shape and _are_codes(name, shape, dtype, scaled if floats else None)):
            raise refusal(f"tensor {name!r:.80} is {dtype}")


def _are_codes(name: str, shape: tuple[int, ...], dtype: "DType", scaled: set[str] | None) -> bool:
    """`scaled` are the tensors and layers that have a scale, and None in a model of integers alone."""
    if len(shape) > 1 and dtype.name in ("int8", "uint8", "uint32") and _WEIGHT.search(name):
        return True
    is_attention_mask = len(shape) == 4 and shape[:2] == (1, 1) and shape[2] == shape[3]
    if scaled is None or dtype.itemsize == 8 or is_attention_mask or _CONSTANT.search(name):
        return False
    if not scaled.isdisjoint((name, _layer(name), f"{_layer(name)}.weight")):
        return True
    return len(shape) > 1 and (dtype.name == "int8" or (dtype.name == "uint8" and bool(_NUMBERED.search(name))))


def check_config(config: Mapping[str, Any]) -> None:
    for key in ("quantization_config", "quantization"):
        if config.get(key):
            raise refusal(f"config.json has {key}")
