"""Whether an adapter means the same as the others: its base model, vocabulary, label order and scaling."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from fedmeld.errors import BadValuesError
from fedmeld.models.adapters import (
    ADDED_TOKENS,
    BASE_MODEL,
    BASE_WEIGHTS,
    LABELS,
    SCALING,
    VARIANT,
    Facts,
    Scaled,
    factor_pairs,
    layer_of,
    scalings_of,
)
from fedmeld.models.layout import Layout
from fedmeld.models.tensors import Tensor

_CANDIDATES = 8
_CACHED = re.compile(r".*/models--([^/]+)/snapshots/[^/]+")
_REMEDIES = {
    BASE_MODEL: "If they are one model, give both the same base_model_name_or_path in PEFT's config",
    LABELS: "If the classes are the same and in the same order, give them the same names in id2label",
    SCALING: "To convert between scalings, give the global model as a PeftModel or an adapter folder",
}


def _model_name(text: str) -> list[str]:
    """The owner and name on the Hugging Face Hub, or only the name where a path or a short form hides the owner."""
    path = text.replace("\\", "/").rstrip("/").casefold()
    path = cached[1].replace("--", "/") if (cached := _CACHED.fullmatch(path)) else path
    path = path.removeprefix("https://huggingface.co/")
    parts = path.split("/")
    return parts if re.fullmatch(r"\w[\w.-]*/[^/]+", path) else parts[-1].split("--")[-2:]


def _agree(topic: str, one: Facts, other: Facts) -> bool:
    first, second = one[topic], other[topic]
    if topic == BASE_MODEL:
        names = zip(_model_name(first[-500:])[::-1], _model_name(second[-500:])[::-1], strict=False)
        return one.get(BASE_WEIGHTS, 0) == other.get(BASE_WEIGHTS, 1) or all(a == b for a, b in names)
    if topic == ADDED_TOKENS:  # a site may have added more, such as one for padding
        return first.startswith(second) or second.startswith(first)
    return first == second or topic == BASE_WEIGHTS  # those differ between dtypes, so they can only confirm


def _difference(topic: str, theirs: Facts, usual: Facts) -> str:
    remedy = f". {_REMEDIES[topic]}" if topic in _REMEDIES else ""
    return f"it differs in its {topic:.40}: {theirs[topic]!r:.130}, not {usual[topic]!r:.130}{remedy}"


def mismatch(theirs: Facts, layout: Layout) -> str | None:
    """How an update contradicts what is known of the global model, if it does."""
    ours = dict(layout.roles.about)
    if VARIANT in theirs and layout.roles.pairs:
        return f"its setting {theirs[VARIANT]!r:.60} makes it other than a sum of products B·A"
    topics = (topic for topic in ours if topic in theirs and topic != SCALING)
    return next((_difference(topic, theirs, ours) for topic in topics if not _agree(topic, theirs, ours)), None)


def outvoted(updates: Sequence[Facts], layout: Layout) -> Iterator[tuple[int, str]]:
    """Where the global model says nothing, the updates that contradict most of those that speak."""
    voters: dict[str, list[int]] = {}
    for row, facts in enumerate(updates):
        for topic in facts.keys() - dict(layout.roles.about).keys():
            voters.setdefault(topic, []).append(row)
    for topic, rows in sorted(voters.items()):
        owners = {updates[row][topic]: updates[row] for row in reversed(rows)}
        texts = Counter(updates[row][topic] for row in rows).most_common(_CANDIDATES)
        votes = [(owners[text], [k for k in rows if not _agree(topic, updates[k], owners[text])]) for text, _ in texts]
        # A short spelling may agree with two that contradict each other, so the strictest with a majority wins.
        winners = [vote for vote in votes if 2 * len(vote[1]) < len(rows)]
        usual, against = max(winners, key=lambda vote: len(vote[1]), default=votes[0])
        yield from ((row, _difference(topic, updates[row], usual)) for row in against)
        for row in sorted(set(rows) - set(against)) if not winners else ():
            yield row, _difference(topic, updates[row], updates[against[0]])


def rescaled(tensors: list[Tensor], theirs: Facts, layout: Layout) -> list[Tensor]:
    """The model with each B, and its bias, made to give the same product under the global model's scaling."""
    ours = dict(layout.roles.about)
    if SCALING not in ours or theirs.get(SCALING, ours[SCALING]) == ours[SCALING]:
        return tensors
    pairs, tensors, kept = factor_pairs(layout.names), tensors.copy(), set(layout.kept)
    layers = [layer_of(name) for name, _ in pairs]
    for (b, a), given, own in zip(pairs, scalings_of(theirs, layers), scalings_of(ours, layers), strict=True):
        if not own or not math.isfinite(given / own):
            raise BadValuesError(f"its scaling is {given}, which cannot be converted to {own}")
        names = [a if layout.places[b] in kept else b, b.removesuffix("weight") + "bias"]
        for index in {layout.places.get(name) for name in names} - kept if given != own else ():
            if index is not None:
                tensors[index] = Scaled(tensors[index], given / own)
    return tensors
