"""Recognising quantised checkpoints. Their integers are codes on each client's own scale."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fedmeld.errors import ModelError
from fedmeld.models.tensors import DType

# As GPTQ, AWQ, bitsandbytes, HQQ, quanto, compressed-tensors and gpt-oss name their tensors.
_PACKED = re.compile(r"(^|\.)(qweight|qzeros|W_q|SCB|weight_packed|weight\.(absmax|quant_map|_data)|\w+_proj_blocks)$")
_WEIGHT = re.compile(r"(^|[./])(weight|kernel)$")


def refusal(evidence: str) -> ModelError:
    return ModelError(f"it is quantised ({evidence}), and cannot be averaged; dequantise it first, or merge adapters")


def check_tensors(names: Sequence[str], shapes: Sequence[tuple[int, ...]], dtypes: Sequence[DType]) -> None:
    for name, shape, dtype in zip(names, shapes, dtypes, strict=True):
        if dtype.kind not in "iu" and not name.endswith(("SCB", "absmax", "quant_map")):
            continue
        codes = dtype.name in ("int8", "uint8", "uint32") and len(shape) > 1 and _WEIGHT.search(name)
        if codes or _PACKED.search(name):
            raise refusal(f"tensor {name!r:.80} is {dtype}")


def check_config(config: Mapping[str, Any]) -> None:
    for key in ("quantization_config", "quantization"):
        if config.get(key):
            raise refusal(f"config.json has {key}")
