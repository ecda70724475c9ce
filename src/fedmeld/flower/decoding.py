"""From a round's replies to models that a `Server` can check."""

from collections.abc import Sequence

import numpy as np

from fedmeld.errors import InvalidValueError, StrategyError, listing
from fedmeld.flower.blobs import check_count, decode
from fedmeld.flower.replies import Reply
from fedmeld.models.containers import Flat, Model, form_of, rebuild
from fedmeld.models.layout import Layout
from fedmeld.models.roles import Declared
from fedmeld.round.agreement import agreement, usual_model
from fedmeld.steps.averages import Mean
from fedmeld.steps.privacy import PrivateMean
from fedmeld.strategy import Strategy


def decoded(
    named: Sequence[tuple[str, Reply]],
    layout: Layout | None,
    rejected: dict[str, str],
    secure: bool,
) -> list[tuple[str, Reply, Flat]]:
    """The replies whose models can be read. The others join the rejected."""
    models = []
    for name, reply in named:
        if reply.fault:
            continue
        try:
            if layout and len(reply.model) > 2 * len(layout.names):  # a few too many are rejected later, by name
                check_count(reply.model, len(layout.names))
            model = decode(reply.model)
            if secure and layout and model.names == layout.names:  # SecAgg+ gives its mean all in floats
                model = model._replace(tensors=layout.with_whole_counters(model.tensors))
            models.append((name, reply, model))
        except InvalidValueError as error:
            rejected[name] = str(error)
    return models


def usual_layout(models: Sequence[Flat]) -> Model:
    """Zeros in the layout that most of the models have."""
    reference = usual_model(models)
    layout = agreement(models, reference, None, Declared(), find_masks=False).layout
    return rebuild(form_of(models[reference].container), map(np.zeros, layout.shapes, layout.dtypes))


def check_works_on_a_mean(strategy: Strategy) -> None:
    steps = [*(step for step in strategy.algorithms if step.extras), *strategy.filters, strategy.rule]
    if blind := [step.name for step in steps if type(step) is not Mean and not isinstance(step, PrivateMean)]:
        raise StrategyError(
            "Every result holds the same Parameters object, as under SecAgg+, which gives the strategy only "
            f"the mean. {listing(blind)} must see each client's own update, and would do nothing."
        )
