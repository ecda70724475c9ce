"""One merge, with no state: `aggregate`."""

import os
from collections.abc import Iterable
from functools import lru_cache

from fedmeld.aggregation.arguments import PATHS, as_list, check_usable, checked_weights, labels_of, listed_patterns
from fedmeld.aggregation.request import Merged, Plan, Request
from fedmeld.errors import warn
from fedmeld.models.budget import within
from fedmeld.models.containers import Model, rebuild
from fedmeld.rounds.screening import checked_seed
from fedmeld.strategy import Strategy, StrategyLike


def aggregate(
    models: Iterable[Model],
    strategy: StrategyLike = "mean",
    *,
    weights: Iterable[float] | None = None,
    base: Model = None,
    names: Iterable[str] | None = None,
    buffers: Iterable[str | int] = (),
    seed: int = 0,
    output: str | os.PathLike[str] | None = None,
    memory: int | str | None = None,
    rank: int | None = None,
) -> Model:
    """Merge models into one with the same container, key order, shapes and dtypes.

    Where models differ in a tensor's dtype, the result takes the majority's. A model that holds NaN,
    infinity or values beyond that dtype is left out with a warning. Any other flaw is an error.
    PEFT LoRA folders merge as their products B·A, into a dict that also has `.config` and `.error`.

    Args:
        models: Arrays, lists or (nested) dicts of arrays, torch modules, or paths of files or folders;
            or one (n, d) array.
        strategy: A `Strategy`, one step, or their text.
        weights: One for each model. Robust rules ignore them unless they say `weighted=True`.
        base: The global model that the clients started from. Clipping, privacy and optimisers need it.
        names: What to call the models in messages and steps; by default their paths or positions.
        buffers: Shell patterns or indices of statistics, beyond BatchNorm's, to keep out of the strategy.
        seed: For steps that draw at random. It has no effect on privacy noise.
        output: A file or folder to write the result to as it is made. Its path is then returned.
        memory: The most memory for reading files, mapped pages included: bytes, or a text such as
            "500MB". The default is 1 GB.
        rank: For LoRA adapters, the rank to cut each product to. Without it, the merge is exact.
    """
    merged = merge(models, strategy, weights, base, names, buffers, seed, output, memory, rank)
    for name, reason in merged.left_out.items():
        warn(f"Left out model {name!r}: {reason}.")
    return merged.model


def merge(
    models: Iterable[Model],
    strategy: StrategyLike,
    weights: Iterable[float] | None = None,
    base: Model = None,
    names: Iterable[str] | None = None,
    buffers: Iterable[str | int] = (),
    seed: int = 0,
    output: str | os.PathLike[str] | None = None,
    memory: int | str | None = None,
    rank: int | None = None,
) -> Merged:
    """As `aggregate`, but returns what happened instead of warning."""
    if memory is not None:
        with within(memory):
            return merge(models, strategy, weights, base, names, buffers, seed, output, None, rank)
    strategy = Strategy.of(strategy)
    check_usable(strategy, base)
    models = as_list(models)
    labels = labels_of(models, names)
    shares = [1.0] * len(models) if weights is None else checked_weights(weights, labels)
    request = Request(strategy, labels, shares, [] if buffers is None else listed_patterns(buffers), checked_seed(seed))
    if output is None and rank is None and not _any_path(frozenset(map(type, (base, *models)))):
        plan = Plan(request, models, base)
        outcome = plan.run()
        return Merged(rebuild(plan.form(), outcome.tensors), outcome, plan.round.rejected)
    from fedmeld.aggregation.on_disk import merge_on_disk

    return merge_on_disk(request, models, base, output, rank)


@lru_cache(maxsize=16)
def _any_path(kinds: frozenset[type]) -> bool:
    return any(issubclass(kind, PATHS) for kind in kinds)
