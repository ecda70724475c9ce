"""Recognising LoRA's factors among a model's tensors."""

import re
from functools import lru_cache

from fedmeld.models.containers import Flat

_FACTOR_B = re.compile(r"((?:.*\.)?lora_(?:embedding_)?)B((?:\..+)?)(?<!bias)")


@lru_cache(maxsize=16)
def factor_pairs(names: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    """The names of B and A, for each product."""
    known = set(names)
    pairs = ((match[0], f"{match[1]}A{match[2]}") for match in map(_FACTOR_B.fullmatch, names) if match)
    return tuple(pair for pair in pairs if pair[1] in known)


def about(model: Flat) -> tuple[tuple[str, str], ...]:
    """What gives the model's tensors their meaning, by topic."""
    return model.about
