"""One merge, with no state: `aggregate`."""

import os
import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from fedmeld.cohort.passes import NonFiniteError
from fedmeld.errors import BadValuesError, DivergedError, InvalidValueError, StrategyError, each, warn
from fedmeld.files.disk import Spool
from fedmeld.files.formats.safetensors import Spec, put_whole
from fedmeld.files.inputs import PATHS, Inputs
from fedmeld.files.merged_adapter import AdapterFolders
from fedmeld.models.adapters import Facts, Rank
from fedmeld.models.budget import HELD_BYTES, budget, within
from fedmeld.models.containers import Flat, Model, flatten, form_of, positions, rebuild
from fedmeld.models.naming import Patterns, listed
from fedmeld.models.roles import Declared, ties_of
from fedmeld.models.tensors import Array, is_torch
from fedmeld.round.agreement import Agreement, agreement, usual_model
from fedmeld.round.checks import check_finite
from fedmeld.round.intake import AT_HAND, Intake, Policy
from fedmeld.round.outcome import Outcome
from fedmeld.round.output import Sink
from fedmeld.round.run import run
from fedmeld.round.setting import Setting
from fedmeld.round.update import Update
from fedmeld.specs.base import checked_count
from fedmeld.strategy import Strategy, StrategyLike

_ONE_MODEL = *PATHS, Mapping, set
_UPDATES = Update, bytes, bytearray


class Merged(NamedTuple):
    model: Model
    """Or the path that it was written to."""
    setting: Setting
    outcome: Outcome


def aggregate(
    models: Iterable[Model],
    strategy: StrategyLike = "mean",
    *,
    weights: Iterable[float] | None = None,
    base: Model = None,
    names: Iterable[str] | None = None,
    buffers: Patterns = (),
    frozen: Patterns = (),
    trained: Patterns = (),
    seed: int = 0,
    output: str | os.PathLike[str] | None = None,
    memory: int | str | None = None,
    rank: int | None = None,
) -> Model:
    """Merge models into one with the same container, key order, shapes and dtypes.

    Where models differ in a tensor's dtype, the result takes the majority's. A model that holds NaN,
    infinity or values beyond that dtype is left out with a warning. Any other flaw is an error.
    LoRA's factors merge as their products B·A. PEFT folders give a dict that also has `.config` and `.error`.

    Args:
        models: Arrays, lists or (nested) dicts of arrays, torch modules, or paths of files or folders;
            or one (n, d) array.
        strategy: A `Strategy`, one step, or their text.
        weights: One for each model. Robust rules ignore them unless they say `weighted=True`.
        base: The global model that the clients started from. Clipping, privacy and `sgd` need it.
        names: What to call the models in messages and steps; by default their paths or positions.
        buffers: Shell patterns or indices of statistics, beyond BatchNorm's, to keep out of the strategy.
        frozen: Those of tensors that nobody trained. They keep the base's values, or those that most models have.
        trained: Those of tensors to put through the strategy, though they look frozen or like statistics.
        seed: For steps that draw at random. It has no effect on privacy noise.
        output: A file or folder to write the result to as it is made. Its path is then returned.
        memory: The most memory for reading files: bytes, or a text such as
            "500MB". The default is 1 GB.
        rank: For LoRA adapters, the rank to cut each product to. Without it, PEFT folders merge exactly,
            and other factors keep their rank.
    """
    declared = Declared(listed(buffers), listed(frozen), listed(trained))
    merged = merge(models, strategy, weights, base, names, declared, seed, output, memory, rank)
    for name, reason in merged.outcome.rejected.items():
        warn(f"Left out model {name!r}: {reason}.")
    return merged.model


def merge(
    models: Iterable[Model],
    strategy: StrategyLike,
    weights: Iterable[float] | None,
    base: Model,
    names: Iterable[str] | None,
    declared: Declared,
    seed: int,
    output: str | os.PathLike[str] | None,
    memory: int | str | None,
    rank: int | None,
) -> Merged:
    """As `aggregate`, but returns what happened instead of warning."""
    if memory is not None:
        with within(memory):
            return merge(models, strategy, weights, base, names, declared, seed, output, None, rank)
    strategy, models = Strategy.of(strategy), _as_list(models)
    _check_runs_once(strategy, base)
    request = _Request(
        strategy, _names(models, names), _weights(models, weights), declared, checked_count("seed", seed, 0)
    )
    given, subjects = (models, request.names) if base is None else ([*models, base], [*request.names, None])
    if output is None and rank is None and not _any_path(frozenset(map(type, given))):
        return _Merge(request, given, subjects).in_memory()
    inputs, rank = Inputs(given, subjects, output), None if rank is None else checked_count("rank", rank)
    adapters = AdapterFolders(inputs) if inputs.adapters else None
    request = request._replace(rank=rank or "exact", facts=adapters.facts) if adapters else request._replace(rank=rank)
    job = _Merge(request, adapters.models if adapters else inputs.models(), subjects)
    if rank and not job.agreed.layout.roles.pairs:
        raise InvalidValueError("rank applies only to LoRA adapters, and these models have no pair of trained factors.")
    return (_to_files if inputs.destination else _to_memory)(job, inputs, adapters)


def _to_memory(job: "_Merge", inputs: Inputs, adapters: AdapterFolders | None) -> Merged:
    first = inputs.opened[job.agreed.reference]
    model, setting, outcome = job.in_memory(first.device if first and not adapters else None)
    inputs.check_unchanged()
    return Merged(adapters.merged(model, outcome.error or 0.0) if adapters else model, setting, outcome)


def _to_files(job: "_Merge", inputs: Inputs, adapters: AdapterFolders | None) -> Merged:
    assert inputs.destination is not None
    layout, strategy = job.agreed.layout, str(job.request.strategy)
    if job.request.rank is None:
        specs = dict(zip(layout.names, map(Spec, layout.shapes, layout.dtypes), strict=True))
        with inputs.writing(specs, job.form(), strategy) as put:
            result = job.run(lambda index, start, values: put(layout.names[index], start, values.reshape(-1)))
        return Merged(inputs.destination.path, *result)
    tensors, setting, outcome = job.spooled()
    if adapters:
        adapters.write(adapters.merged(tensors, outcome.error or 0.0), strategy)
    else:
        with inputs.writing({name: Spec(t.shape, t.dtype) for name, t in tensors.items()}, job.form(), strategy) as put:
            put_whole(put, tensors)
    return Merged(inputs.destination.path, setting, outcome)


class _Request(NamedTuple):
    strategy: Strategy
    names: Sequence[str]
    weights: Sequence[Any]
    declared: Declared
    seed: int
    rank: Rank = None
    facts: Facts | None = None
    """What the result's config will say."""


class _Merge:
    """Models, with the layout that most of them have."""

    def __init__(self, request: _Request, given: Sequence[Model], subjects: Sequence[str | None]) -> None:
        self.request, self.models = request, each(flatten, given, subjects)
        self.base = self.models.pop() if subjects[-1] is None else None
        self.agreed = self._agreement(0, find_masks=False)
        if not self.agreed.fitted and (usual := usual_model(self.models)):
            self.agreed = self._agreement(usual, find_masks=False)

    def _agreement(self, reference: int, find_masks: bool) -> Agreement:
        def agree(model: int) -> Agreement:
            return agreement(self.models, model, self.base, self.request.declared, find_masks, self.request.facts)

        return each(agree, [reference], [self.request.names[reference]])[0]

    def form(self) -> Any:
        return form_of(self.models[self.agreed.reference].container)

    def in_memory(self, device: str | None = None) -> Merged:
        setting, outcome = self.run()
        layout, tensors = setting.layout, outcome.tensors
        if layout.kept:  # they are still an input's own
            copies = layout.frozen.split(layout.frozen.pack(tensors))
            tensors = [copies.get(layout.ties.get(index, index), tensor) for index, tensor in enumerate(tensors)]
        return Merged(rebuild(self.form(), tensors, device), setting, outcome)  # type: ignore[arg-type]

    def spooled(self) -> Merged:
        """Into a temporary file, where the ranks, and so an output's header, are known only at the end."""
        layout, spool, turn = self.agreed.layout, Spool(), threading.Lock()
        slots = list(map(spool.reserve, layout.shapes, layout.dtypes))

        def put(index: int, start: int, values: Array) -> None:
            if values.ndim > 1:  # a factor, which comes whole
                with turn:
                    slots[index] = spool.reserve(values.shape, values.dtype)
            if values.size:
                spool.put(slots[index], start, values)

        setting, outcome = self.run(put)
        return Merged(dict(zip(layout.names, slots, strict=True)), setting, outcome)

    def run(self, sink: Sink | None = None) -> tuple[Setting, Outcome]:
        """Bad values and masks of −inf are rare, so they are looked for only once a first try has met one."""
        with suppress(BadValuesError, DivergedError, NonFiniteError):
            return self._try(self.agreed, sink, careful=False)
        return self._try(self._agreement(self.agreed.reference, find_masks=True), sink, careful=True)

    def _try(self, agreed: Agreement, sink: Sink | None, careful: bool) -> tuple[Setting, Outcome]:
        (strategy, names, weights, _, seed, rank, _), layout = self.request, agreed.layout
        if self.base is not None:
            strategy.check_roles(self.base, self.request.declared, layout.roles)
        if layout.buffers.size:
            strategy.privacy.check_statistics(layout.names[layout.buffers.indices[0]])
        if layout.roles.pairs:
            each(strategy.check_fits, [layout], [names[agreed.reference]])
        base = self.base and each(layout.conform, [self.base], [None])[0]
        setting = Setting(strategy, layout, base, agreed.kept, seed, remembers=False, rank=rank)
        if careful and base:
            check_finite(setting, base, "The base model")
        intake = Intake(setting, Policy(True, not careful, names[agreed.reference]))
        measure = careful or (base is not None and any(step.needs_base for step in strategy.steps))
        if agreed.fitted:
            admitted = intake.admit_fitted(names, self.models, weights, measure)
        else:
            admitted = intake.admit(list(map(Update, self.models, weights, names)), measure)
        if not any(entry.weight for entry in admitted.entries) and not admitted.rejected:
            raise InvalidValueError("The weights sum to zero.")
        return setting, run(setting, admitted, sink)


def _check_runs_once(strategy: Strategy, base: Model) -> None:
    for step in strategy.steps:
        if step.needs_callable or step.extras or step is strategy.sampler or step in strategy.algorithms:
            lack = f"the callable {step.needs_callable}=" if step.needs_callable else "rounds"
            raise StrategyError(f"{step.name} needs {lack}, so it runs only in a Server.")
        if step.needs_base and base is None:
            raise StrategyError(
                f"{step.name} acts on deltas, so it needs the base model that the clients started from."
            )
        if lost := step.lost_in_one_merge():
            raise StrategyError(
                f"One merge keeps nothing for the next, so {step.name} would lose {lost}. Use a Server, with "
                "checkpoints= if each round is a new process."
            )


def _as_list(models: Any) -> list[Model]:
    if isinstance(models, np.ndarray) or is_torch(models):
        matrix: Any = models
        models = list(np.asarray(matrix) if isinstance(matrix, np.matrix) else matrix) if matrix.ndim else []
    elif type(models) is not list and (
        isinstance(models, _ONE_MODEL) or is_torch(models, "Module") or not isinstance(models, Iterable)
    ):
        raise InvalidValueError(f"models must be a list of models, not one {type(models).__name__}.")
    if not (found := list(models) if isinstance(models, AT_HAND) else _copies(models)):
        raise InvalidValueError("There are no models to aggregate.")
    if isinstance(found[0], _UPDATES):
        raise InvalidValueError(
            "aggregate takes models, with weights= and names=. Give an Update, or its bytes, to Server.step."
        )
    return found


def _copies(models: Iterable[Model]) -> list[Model]:
    """A generator may reuse its item's memory and container for the next."""
    spool, copies = Spool(min(HELD_BYTES, budget.get() // 4)), list[Model]()
    for model in models:
        if not isinstance(model, (*PATHS, *_UPDATES)):
            flat = each(flatten, [model], [str(len(copies))])[0]
            blank = rebuild(form_of(flat.container), repeat(np.empty(0)))
            ties = dict(ties_of(flat))
            own = {name: spool.copy(t) for name, t in zip(flat.names, flat.tensors, strict=True) if name not in ties}
            model = Flat(flat.names, [own[ties.get(name, name)] for name in flat.names], blank, module=flat.module)
        copies.append(model)
    return copies


def _names(models: Sequence[Model], names: Iterable[str] | None) -> Sequence[str]:
    if names is not None:
        found = list(map(str, _one_each(names, len(models), "names")))
    elif isinstance(models[0], PATHS):
        found = [str(model if isinstance(model, PATHS) else k) for k, model in enumerate(models)]
    else:
        return positions(len(models))
    if len(set(found)) < len(found):
        raise InvalidValueError(f"The model {Counter(found).most_common(1)[0][0]!r} is given twice.")
    return found


def _weights(models: Sequence[Model], weights: Iterable[float] | None) -> list[Any]:
    return [1.0] * len(models) if weights is None else _one_each(weights, len(models), "weights")


def _one_each(values: Any, count: int, what: str) -> list[Any]:
    values = values.tolist() if isinstance(values, np.ndarray) or is_torch(values) else values
    if isinstance(values, str | Mapping | set) or not isinstance(values, Iterable):
        raise InvalidValueError(f"{what} must be a list in the order of the models, not a {type(values).__name__}.")
    if len(found := list(values)) != count:
        raise InvalidValueError(f"There are {count} models but {len(found)} {what}.")
    return found


@lru_cache(maxsize=16)
def _any_path(kinds: frozenset[type]) -> bool:
    return any(issubclass(kind, PATHS) for kind in kinds)
