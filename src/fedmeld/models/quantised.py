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
_WEIGHT = re.compile(r"(^|[./])(weight|kernel|w|embeddings?|vars/\d+)$")
_NUMBERED = re.compile(r"(^|[./_])\d+$")
_SCALE = re.compile(r"[._/]?(scales?(_inv)?|absmax|zero_points?)$")
_CONSTANT = re.compile(r"mask|index|indices|ids$")


def is_code(dtype: str) -> bool:
    """Whether only quantised tensors have a dtype of this name."""
    return bool(_CODE.search(dtype))


def refusal(evidence: str) -> ModelError:
    return ModelError(f"it is quantised ({evidence}), and cannot be averaged; dequantise it first, or merge adapters")


def _layer(name: str) -> str:
    return name[: max(name.rfind("."), name.rfind("/"), 0)]


def check_tensors(names: Sequence[str], shapes: Sequence[tuple[int, ...]], dtypes: Sequence["DType"]) -> None:
    """Counters, indices and masks are integers too. Codes have a weight's name or shape, or a scale beside them."""
    floats = [name for name, dtype in zip(names, dtypes, strict=True) if dtype.kind not in "iub"]
    scaled = {name[: match.start()] for name in floats if (match := _SCALE.search(name))}
    for name, shape, dtype in zip(names, shapes, dtypes, strict=True):
        codes: object = (dtype.kind in "iu" or name.endswith(("SCB", "absmax", "quant_map"))) and _PACKED.search(name)
        if dtype.kind in "iu" and dtype.itemsize < 8 and shape and not _CONSTANT.search(name):
            is_matrix = len(shape) > 1 and shape[:2] != (1, 1)  # an attention mask is 1 × 1 × n × n
            is_unnamed = dtype.name == "int8" or (dtype.name == "uint8" and _NUMBERED.search(name))
            is_weight = len(shape) > 1 and dtype.name in ("int8", "uint8", "uint32") and _WEIGHT.search(name)
            has_scale = name in scaled or _layer(name) in scaled or f"{_layer(name)}.weight" in scaled
            codes = codes or has_scale or is_weight or (floats and is_matrix and is_unnamed)
        if codes:
            raise refusal(f"tensor {name!r:.80} is {dtype}")


def check_config(config: Mapping[str, Any]) -> None:
    for key in ("quantization_config", "quantization"):
        if config.get(key):
            raise refusal(f"config.json has {key}")
