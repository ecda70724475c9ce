"""The layout of models that come with no server to say what it is: the one that most of them have."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from fedmeld.errors import InvalidValueError, MismatchError
from fedmeld.models.adapters import SCALING, Facts, about, factor_pairs
from fedmeld.models.containers import Flat
from fedmeld.models.dtypes import majority_dtypes
from fedmeld.models.layout import Layout
from fedmeld.models.modules import kinds_of
from fedmeld.models.naming import matching, plain_names, renamed
from fedmeld.models.roles import Declared, Roles, roles_of, ties_of
from fedmeld.models.statistics import statistics_of
from fedmeld.models.tensors import Tensor, same_values

_SEARCHED_FOR_MASKS = 3


class Agreement(NamedTuple):
    reference: int
    """The model whose container and names the result takes."""
    layout: Layout
    fitted: bool
    """Whether all have exactly that layout."""
    kept: Sequence[Tensor]
    """A model that holds the values of the frozen tensors."""


def usual_model(models: Sequence[Flat]) -> int:
    """One with the tensors and shapes of most. It has every name of a tied tensor, and no prefix if it can."""
    firsts = {model.names: place for place, model in reversed(list(enumerate(models)))}
    same: dict[str, str] = {}
    for place in firsts.values() if len(firsts) > 1 else ():
        plain = dict(zip(models[place].names, plain_names(models[place].names), strict=True))
        same |= {plain[name]: plain[first] for name, first in ties_of(models[place])}
    kinds = [
        frozenset(
            (same.get(name, name), tensor.shape)
            for name, tensor in zip(plain_names(model.names), model.tensors, strict=True)
        )
        for model in models
    ]
    usual = Counter(kinds).most_common(1)[0][0]
    alike = [place for place, kind in enumerate(kinds) if kind == usual]
    return min(
        alike, key=lambda place: (-len(names := models[place].names), names != plain_names(names) and len(names) > 1)
    )


def agreement(
    models: Sequence[Flat],
    reference: int,
    base: Flat | None,
    declared: Declared,
    find_masks: bool,
    facts: Facts | None = None,
) -> Agreement:
    """Models that do not fit are passed over. The intake will name them."""
    model = models[reference]
    if base is not None and model.module is None:
        model = model._replace(module=base.module)
    roles = roles_of(model, declared, find_masks=False)
    if is_adapter := bool(factor_pairs(model.names)):  # what no base says, the intake puts to the vote
        roles = roles._replace(
            about=tuple(
                sorted((_usual_scaling(models) | dict(about(base) if base else ()) | dict(facts or {})).items())
            )
        )
    if base is not None and base.names == model.names:  # a client's values could hide what a list's tensors are
        statistics, variances, _ = statistics_of(base)
        found = (
            statistics - matching(model.names, declared.trained) - roles.frozen if base.module is None else frozenset()
        )
        roles = roles._replace(statistics=roles.statistics | found, variances=roles.variances | (variances & found))
    if base is not None and not roles.ties and (ties := ties_of(base)):  # copying a client's model unties it
        ours = renamed(base.names, model.names)
        roles = roles._replace(ties=tuple((ours[a], ours[b]) for a, b in ties if a in ours and b in ours))
    layout = Layout.of(model, roles)
    fitted = layout.is_exactly(models)
    if fitted and not (find_masks or roles.frozen or roles.ties or is_adapter):
        return Agreement(reference, layout, True, ())
    arranged = []
    for each in models:
        with suppress(MismatchError):
            arranged.append(layout.arrange(each))
    for tensors in arranged[:_SEARCHED_FOR_MASKS] if find_masks else ():
        roles = roles._replace(frozen=roles.frozen | roles_of(model._replace(tensors=tensors), declared).frozen)
    told = matching(model.names, declared.frozen)
    if roles.frozen - told and (base is None or base.module is None):  # one client's training is not outvoted
        learned = (renamed(kinds_of(each).learned, model.names).values() for each in models)
        roles = roles._replace(frozen=roles.frozen.difference(*learned) | told)
    own = None
    with suppress(MismatchError):
        own = base and layout.arrange(base)
    roles, kept = _borne_out(layout, roles, arranged, own, told)
    if is_adapter:  # a factor that only seemed frozen is one of a pair after all
        pairs = roles_of(model._replace(module=None), declared, find_masks=False).pairs
        roles = roles._replace(pairs=tuple(pair for pair in pairs if roles.frozen.isdisjoint(pair)))
    return Agreement(reference, Layout.of(model, roles, majority_dtypes(arranged)), False, kept)


def _usual_scaling(models: Sequence[Flat]) -> dict[str, str]:
    stated = Counter(text for model in models for topic, text in about(model) if topic == SCALING)
    return next(({SCALING: text} for text, count in stated.items() if 2 * count > stated.total()), {})


def _borne_out(
    layout: Layout,
    roles: Roles,
    models: Sequence[Sequence[Tensor]],
    base: Sequence[Tensor] | None,
    declared: frozenset[str],
) -> tuple[Roles, list[Tensor]]:
    """One model's word is not enough: a tie holds if all have it, and a tensor is frozen if most have the same."""
    places, kept, frozen = layout.places, list(base or models[0]), set(declared if base else ())
    ties = [tie for tie in roles.ties if all(same_values(m[places[tie[0]]], m[places[tie[1]]]) for m in models)]
    for name in roles.frozen - frozen:
        given = [model[places[name]] for model in models]
        candidate = base[places[name]] if base else _likely_majority(given)
        if 2 * sum(same_values(candidate, tensor) for tensor in given) > len(given):
            frozen.add(name)
            kept[places[name]] = candidate
        elif name in declared:
            raise InvalidValueError(f"tensor {name!r} is frozen, and most models differ in it; give the base model")
    return roles._replace(frozen=frozenset(frozen), ties=tuple(ties)), kept


def _likely_majority(tensors: Sequence[Tensor]) -> Tensor:
    """If any value is that of most, this is it. Boyer and Moore's vote."""
    candidate, lead = tensors[0], 0
    for tensor in tensors:
        candidate = candidate if lead else tensor
        lead += 1 if same_values(candidate, tensor) else -1
    return candidate
