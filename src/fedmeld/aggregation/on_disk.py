"""A merge that reads or writes files: of whole models, or of LoRA adapters."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedmeld.aggregation.arguments import BASE, PATHS, each
from fedmeld.aggregation.request import Merged, Plan, Request
from fedmeld.errors import InvalidValueError, ModelError
from fedmeld.lora import stand_ins
from fedmeld.lora.adapter import read_adapter
from fedmeld.lora.merger import Merger, checked_rank
from fedmeld.models import folders
from fedmeld.models.companions import companions, shared_metadata
from fedmeld.models.containers import Model, rebuild
from fedmeld.models.destination import Destination
from fedmeld.models.disk import File, Spool
from fedmeld.models.files import Opened, open_model
from fedmeld.models.formats.safetensors import Spec, put_whole
from fedmeld.models.layout import Layout
from fedmeld.models.tensors import Tensor


class _Inputs:
    """The models and then the base, if there is one. Those given by path are opened."""

    def __init__(self, labels: Sequence[str], models: Sequence[Model], base: Model) -> None:
        self.count = len(models)
        self.given, self.labels = (list(models), labels) if base is None else ([*models, base], [*labels, BASE])
        self.paths = [Path(model) if isinstance(model, PATHS) else None for model in self.given]
        self.folders = [path and (folders.adapter_folder(path) or folders.model_folder(path)) for path in self.paths]
        self.opened: list[Opened | None] = []
        seen: dict[str, int] = {}
        for position, path in enumerate(self.paths[: self.count]):
            if path and seen.setdefault(os.path.realpath(folders.adapter_folder(path) or path), position) != position:
                raise InvalidValueError(f"The model {str(path)!r} is given twice.")

    def are_adapters(self) -> bool:
        kinds = [bool(folder and folders.adapter_folder(folder)) for folder in self.folders]
        if any(kinds) and not all(kinds):
            adapter, other = (self.labels[kinds.index(kind)] for kind in (True, False))
            raise ModelError(
                f"{adapter!r} is a LoRA adapter, and {other!r} is not a folder with {folders.ADAPTER_CONFIG}. "
                "Adapters merge only with adapters."
            )
        return all(kinds)

    def open(self) -> None:
        spool = Spool()
        self.opened = each(lambda path: path and open_model(path, spool), self.paths, self.labels)

    def files(self) -> list[File]:
        return [file for model in self.opened if model for file in model.files]

    def check_unchanged(self) -> None:
        """Each read checks too, but a file can change under the last map of it."""
        for file in self.files():
            file.check_unchanged()

    def split(self, items: Sequence[Model]) -> tuple[Sequence[Model], Model]:
        """One item for each model, and the base's or None."""
        return items[: self.count], items[-1] if len(items) > self.count else None

    def companions(self) -> dict[str, bytes]:
        clients, base = self.split(self.folders)
        return companions(dict(zip(self.labels, clients, strict=False)), base)


def merge_on_disk(
    request: Request, models: Sequence[Model], base: Model, output: str | os.PathLike[str] | None, rank: int | None
) -> Merged:
    if output is not None and not isinstance(output, PATHS):
        raise InvalidValueError(f"output must be a path, not a {type(output).__name__}.")
    try:
        inputs = _Inputs(request.labels, models, base)
        adapters, rank = inputs.are_adapters(), checked_rank(rank)
    except OSError as error:
        raise ModelError(f"Model {error.filename!r:.200}: it cannot be opened ({error.strerror}).") from error
    destination = None if output is None else Destination(output, any(inputs.folders))
    if destination:
        destination.check_spares(filter(None, (*inputs.paths, *inputs.folders)))
    if adapters:
        stand_ins.check_strategy(request.strategy)
        if destination and not destination.is_folder:
            raise ModelError(f"Output {str(output)!r}: a merged adapter needs its config, so name a folder.")
    inputs.open()
    if rank and not adapters:
        raise InvalidValueError(f"rank applies only to LoRA adapters, which are folders with {folders.ADAPTER_CONFIG}.")
    if destination:
        destination.check_spares(file.path for file in inputs.files())
    return (
        _merge_adapters(request, inputs, destination, rank) if adapters else _merge_models(request, inputs, destination)
    )


def _specs(layout: Layout) -> dict[str, Spec]:
    return dict(zip(layout.names, map(Spec, layout.shapes, layout.dtypes), strict=True))


def _merge_models(request: Request, inputs: _Inputs, destination: Destination | None) -> Merged:
    models = [opened.flat if opened else given for opened, given in zip(inputs.opened, inputs.given, strict=True)]
    plan = Plan(request, *inputs.split(models))
    if destination is None:
        outcome, first = plan.run(), inputs.opened[0]
        inputs.check_unchanged()
        return Merged(
            rebuild(plan.form(), outcome.tensors, first.device if first else None), outcome, plan.round.rejected
        )
    names, specs = plan.round.layout.names, _specs(plan.round.layout)
    if destination.is_folder:
        files = inputs.companions()
        weights = folders.DIFFUSERS_WEIGHTS if b'"_class_name"' in files.get(folders.CONFIG, b"") else folders.WEIGHTS
        writing = destination.folder(weights, specs, files, {"strategy": str(request.strategy)}, shard=True)
    else:
        writing = destination.file(specs, plan.form(), shared_metadata(inputs.opened[: inputs.count]))
    with writing as put:
        outcome = plan.run(lambda index, start, values: put(names[index], start, values))
        inputs.check_unchanged()
    return Merged(destination.path, outcome, plan.round.rejected)


def _merge_adapters(request: Request, inputs: _Inputs, destination: Destination | None, rank: int | None) -> Merged:
    pairs = [(folder, model.flat) for folder, model in zip(inputs.folders, inputs.opened, strict=True) if model]
    with np.errstate(all="ignore"):
        merger = Merger(each(lambda pair: read_adapter(*pair), pairs, inputs.labels), request.labels, request.strategy)
    plan = Plan(request, *inputs.split(merger.models()))
    layout = plan.round.layout
    if destination is None:
        outcome = plan.run()
        adapter = merger.adapter(dict(zip(layout.names, outcome.tensors, strict=True)), rank, Spool(sys.maxsize))
        return Merged(adapter, outcome, plan.round.rejected, adapter.error)
    # The ranks, and so the file's header, are known only at the end. Until then all waits in a spool.
    spool, files = Spool(), inputs.companions()
    slots = list(map(spool.reserve, layout.shapes, layout.dtypes))
    outcome = plan.run(lambda index, start, values: spool.put(slots[index], start, values))
    merged: dict[str, Tensor] = dict(zip(layout.names, slots, strict=True))
    adapter = merger.adapter(merged, rank, spool)
    files.pop(folders.CONFIG, None)  # loaders would take the folder for a whole model
    files[folders.ADAPTER_CONFIG] = json.dumps(adapter.config, indent=2).encode() + b"\n"
    specs = {name: Spec(tensor.shape, tensor.dtype) for name, tensor in adapter.items()}
    notes = {"strategy": str(request.strategy), "error": adapter.error}
    with destination.folder(folders.ADAPTER_WEIGHTS, specs, files, notes, shard=False) as put:
        put_whole(put, adapter)
    return Merged(destination.path, outcome, plan.round.rejected, adapter.error)
