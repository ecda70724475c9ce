"""What a PEFT folder's other files say of its tensors: their scaling, base model, labels and vocabulary."""

import math
import re
import time
from collections.abc import Mapping
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from fedmeld.errors import ModelError
from fedmeld.files.folders import ADAPTER_CONFIG, CONFIG, adapter_folder, member, read_json
from fedmeld.files.formats.limits import parse_json
from fedmeld.models.adapters import (
    ADDED_TOKENS,
    SCALING,
    VARIANT,
    VOCABULARY,
    config_facts,
    factor_pairs,
    layer_of,
    scaling_text,
)
from fedmeld.models.budget import MB, size_text
from fedmeld.models.containers import Flat

_VOCABULARIES = "tokenizer.json", "vocab.json", "vocab.txt"
_SENTENCEPIECE = "tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model"
_MOST_BYTES = 64 * MB
_MOST_PATTERN_LENGTH = 300
_MATCHING_SECONDS = 10


def with_facts(model: Flat, path: Path) -> Flat:
    """The model, with what its folder says of it if it is a LoRA adapter's."""
    folder = adapter_folder(path)
    if folder is None or (config := read_json(folder, ADAPTER_CONFIG)).get("peft_type") != "LORA":
        return model
    labels = read_json(folder, CONFIG).get("id2label") if (folder / CONFIG).exists() else None
    facts = config_facts(config, labels) | dict(_vocabulary(folder))
    shapes = {name: tensor.shape for name, tensor in zip(model.names, model.tensors, strict=True)}
    ranks = {layer_of(b): shapes[a][0] for b, a in factor_pairs(model.names) if shapes[a] and shapes[a][0]}
    if ranks and VARIANT not in facts:
        facts[SCALING] = scaling_text(scalings(config, ranks))
    return model._replace(about=tuple(sorted(facts.items())))


def _content(folder: Path, name: str) -> bytes:
    if not (folder / name).exists():
        return b""
    if (file := member(folder, name)).size > _MOST_BYTES:
        raise ModelError(f"{name} is over the limit of {size_text(_MOST_BYTES)}")
    return file.bytes(0, file.size)


def _vocabulary(folder: Path) -> Mapping[str, str]:
    if name := next((name for name in _VOCABULARIES if (folder / name).exists()), None):
        return _tokens(name, _content(folder, name), _content(folder, "added_tokens.json"))
    return {
        f"{VOCABULARY} in {name}": _digest(content) for name in _SENTENCEPIECE if (content := _content(folder, name))
    }


@lru_cache(maxsize=1)  # the sites' files are mostly the same, and slow to parse
def _tokens(name: str, content: bytes, more: bytes) -> Mapping[str, str]:
    """By the tokens and their ids, whichever file holds them and however it is laid out."""
    try:
        added = parse_json(more, "added_tokens.json") if more else {}
        if name == "vocab.txt":
            tokens: Any = content.decode("utf-8-sig", "replace").replace("\r\n", "\n").removesuffix("\n").split("\n")
        elif name == "vocab.json":
            tokens = parse_json(content, name)
        else:
            whole = parse_json(content, name)
            tokens = whole.get("model", {}).get("vocab", {})
            added |= {token["content"]: token["id"] for token in whole.get("added_tokens", ())}
        if isinstance(tokens, list):  # a unigram model's come with their scores
            tokens = {token if isinstance(token, str) else token[0]: place for place, token in enumerate(tokens)}
        later = sorted((place, token) for token, place in added.items() if token not in tokens)
        facts = {
            VOCABULARY: f"{len(tokens):,} tokens ({_digest(ascii(sorted(tokens.items())).encode())})" if tokens else "",
            ADDED_TOKENS: "".join(f"{place}: {token!a} " for place, token in later),
        }
    except (AttributeError, LookupError, TypeError):
        raise ModelError(f"{name} holds no vocabulary that can be read") from None
    return {topic: text for topic, text in facts.items() if text}


def _digest(content: bytes) -> str:
    return sha256(content).hexdigest()[:16]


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
