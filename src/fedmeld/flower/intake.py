"""From a round's replies to models that a `Server` can check."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedmeld.errors import InvalidValueError, StrategyError, listing
from fedmeld.flower import protocol
from fedmeld.flower.blobs import check_count, decode
from fedmeld.flower.replies import Reply
from fedmeld.models.containers import Flat, Model, form_of, rebuild
from fedmeld.models.layout import Layout
from fedmeld.server.setup import whole_counters
from fedmeld.steps.averages import Mean
from fedmeld.strategy import Strategy

USE_SITE = "train with fedmeld.flower.client.Site"


def give_ids(replies: Sequence[Reply], configured: bool) -> None:
    """Mocks often have no id, or all the same. In a real round only a failure lacks one, and stays so."""
    seen = set[str]()
    for place, reply in enumerate(replies):
        if not configured or not (reply.node or reply.failed):
            number = str(place).zfill(len(str(len(replies) - 1)))  # sorted by name, they keep their order
            reply.node = f"{reply.node}#{number}" if reply.node in seen else reply.node or number
            seen.add(reply.node)


def decoded(
    named: Sequence[tuple[str, Reply]],
    strategy: Strategy,
    layout: Layout | None,
    rejected: dict[str, str],
    secure: bool,
) -> list[tuple[str, Reply, Flat]]:
    """The replies whose models can be read. The others join the rejected."""
    models, counted = [], next((step for step in strategy.algorithms if step.reports), None)
    for name, reply in named:
        if reply.fault:
            continue
        try:
            if layout and len(reply.model) > 2 * len(layout.names):  # a few too many are rejected later, by name
                check_count(reply.model, len(layout.names))
            if counted and protocol.STEPS not in reply.notes:
                raise InvalidValueError(f"{counted.name} needs the client's help; {USE_SITE}")
            model = decode(reply.model)
            if secure and layout and model.names == layout.names:  # SecAgg+ gives its mean all in floats
                model = model._replace(tensors=whole_counters(layout, model.tensors))
            models.append((name, reply, model))
        except InvalidValueError as error:
            rejected[name] = str(error)
    return models


def usual_layout(models: Sequence[Flat]) -> Model:
    """Zeros in the layout that most of the models have."""
    layouts = [frozenset((n, t.shape, t.dtype) for n, t in zip(m.names, m.tensors, strict=True)) for m in models]
    usual = models[layouts.index(Counter(layouts).most_common(1)[0][0])]
    return rebuild(form_of(usual.container), [np.zeros(tensor.shape, tensor.dtype) for tensor in usual.tensors])


def check_works_on_a_mean(strategy: Strategy) -> None:
    steps = [*(step for step in strategy.algorithms if step.reports), *strategy.filters, strategy.rule]
    if blind := [step.name for step in steps if type(step) is not Mean]:
        raise StrategyError(
            "Every result holds the same Parameters object, as under SecAgg+, which gives the strategy only "
            f"the mean. {listing(blind)} must see each client's own update, and would do nothing."
        )
