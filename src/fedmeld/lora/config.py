"""What an adapter_config.json says of its products, and the one for a merged adapter."""

import json
import math
import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from fedmeld.errors import ModelError, warn
from fedmeld.files.configs import majority

# Settings that leave an adapter a plain sum of scaled products. Any other must be off, so that a
# variant which PEFT adds later is refused rather than merged wrongly.
_PLAIN = frozenset({
    "peft_type", "peft_version", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "init_lora_weights",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "inference_mode", "auto_mapping",
    "megatron_core", "qalora_group_size", "eva_config", "runtime_config",
})  # fmt: skip
_INHERITED = (
    "base_model_name_or_path", "revision", "task_type", "lora_dropout",
    "modules_to_save", "bias", "lora_bias", "fan_in_fan_out",
)  # fmt: skip
_NEEDED_TO_LOAD = _INHERITED[-4:]
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others also change the frozen weights

_MOST_PATTERN_LENGTH = 300
_MATCHING_SECONDS = 10


def check_plain(config: Mapping[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise ModelError(f"it is a {config.get('peft_type')!r:.40} adapter, and only LORA adapters merge as products")
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        raise ModelError(
            f"its init_lora_weights={config['init_lora_weights']!r:.40} changes the frozen weights too; "
            "save it with path_initial_model_for_weight_conversion"
        )
    for key, value in config.items():
        if value and key not in _PLAIN and key not in _INHERITED:
            raise ModelError(f"its setting {key!r:.60} makes it other than a sum of products B·A")


def _compiled(pattern: str) -> re.Pattern[str]:
    """As PEFT reads a key of a pattern, unless matching it could take for ever."""
    bare = re.sub(r"\\.|\[\^?[\w-]+\]", "x", pattern)
    repeats = sum(map(bare.count, "*+?{"))
    if len(pattern) > _MOST_PATTERN_LENGTH or repeats > 2 or bare.count("(") > 2 or re.search(r"\)[*+{]|\(\?|\[", bare):
        raise ModelError(f"its pattern {pattern!r:.60} is too intricate: the limit is two repeats and two plain groups")
    try:
        return re.compile(rf"(.*\.)?({pattern})$")
    except (re.error, OverflowError) as error:
        raise ModelError(f"its pattern {pattern!r:.60} is not a regular expression") from error


@lru_cache(maxsize=8)
def _matches(patterns: tuple[str, ...], modules: tuple[str, ...]) -> list[str | None]:
    """The first pattern that matches each module."""
    found: dict[str, str] = {}
    deadline = time.monotonic() + _MATCHING_SECONDS
    for pattern in patterns:
        match = _compiled(pattern).match
        for module in modules:
            if module not in found and match(module):
                found[module] = pattern
            if time.monotonic() > deadline:
                raise ModelError(f"its rank and alpha patterns take over {_MATCHING_SECONDS} seconds to match")
    return [found.get(module) for module in modules]


def _by_module(config: Mapping[str, Any], key: str, pattern_key: str, modules: tuple[str, ...]) -> list[float]:
    patterns, default = config.get(pattern_key) or {}, config.get(key, 8)
    if not isinstance(patterns, dict):
        raise ModelError(f"its {pattern_key} is not a mapping")
    for value in (default, *patterns.values()):
        if type(value) not in (int, float) or (isinstance(value, int) and abs(value) > 2**63):
            raise ModelError(f"its {key} must be a number, not {value!r:.40}")
    matches = _matches(tuple(patterns), modules)
    return [
        patterns.get(module if match is None else match, default)
        for module, match in zip(modules, matches, strict=True)
    ]


def scalings(config: Mapping[str, Any], ranks: Mapping[str, int]) -> dict[str, float]:
    """What PEFT multiplies each module's B·A by, given the ranks that its tensors have."""
    modules, scales = tuple(ranks), {}
    stated, alphas = (
        _by_module(config, "r", "rank_pattern", modules),
        _by_module(config, "lora_alpha", "alpha_pattern", modules),
    )
    for module, rank, alpha in zip(modules, stated, alphas, strict=True):
        if rank != ranks[module]:
            raise ModelError(f"its config gives {module!r:.100} rank {rank}, and its tensors have rank {ranks[module]}")
        scales[module] = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return scales


def inherited(configs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The settings that the merged adapter takes from the majority."""

    def vote(value: Any) -> str:
        # PEFT lists the task's head again each time that an adapter is loaded and saved.
        return json.dumps(sorted(set(map(str, value))) if isinstance(value, list) and value else value or None)

    settings = {}
    for key in _INHERITED:
        winner = majority([vote(None if config.get(key) == "none" else config.get(key)) for config in configs])
        if winner is None and key in _NEEDED_TO_LOAD:
            raise ModelError(f"No majority of the adapters agrees on {key}.")
        if winner is None and key == "base_model_name_or_path":
            warn("No majority of the adapters names the same base model. Check that they were trained on one.")
        if winner and json.loads(winner):
            settings[key] = json.loads(winner)
    return settings


def merged_config(settings: Mapping[str, Any], ranks: Mapping[str, int]) -> dict[str, Any]:
    """Every alpha equals its rank, so that the saved B·A is the product itself."""
    usual = Counter(ranks.values()).most_common(1)[0][0]
    others = {f"^{re.escape(module)}": rank for module, rank in ranks.items() if rank != usual}
    return {
        "peft_type": "LORA",
        **settings,
        "target_modules": list(ranks),
        "r": usual,
        "lora_alpha": usual,
        "rank_pattern": others,
        "alpha_pattern": others,
        "inference_mode": True,
    }
