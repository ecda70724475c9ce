"""`fedmeld list`."""

import inspect
from typing import Any

from fedmeld.cli.console import AsJson, Imports, import_modules, print_json, print_table


def list_steps(imports: Imports = None, as_json: AsJson = False) -> None:
    """Show every step and preset that a strategy can hold, and what a simulation can name."""
    from fedmeld.simulation.attacks import Attack
    from fedmeld.simulation.data.bundled import Dataset
    from fedmeld.simulation.data.partitions import Partition
    from fedmeld.simulation.models.choice import Architecture
    from fedmeld.steps.base import PRESETS
    from fedmeld.strategy import SLOTS

    import_modules(imports)
    kinds: dict[Any, str] = {**SLOTS, **{kind: kind.family.noun for kind in (Attack, Partition, Dataset, Architecture)}}
    rows = [
        (slot, step.name, _arguments(step), inspect.cleandoc(step.__doc__ or "").partition("\n")[0])
        for kind, slot in kinds.items()
        for step in kind.family.kinds()
        if issubclass(step, kind)
    ] + [("preset", name, "", meaning) for name, meaning in PRESETS.items()]
    headers = ("kind", "name", "arguments", "summary")
    if as_json:
        print_json([dict(zip(headers, row, strict=True)) for row in rows])
    else:
        print_table(headers, rows)


def _arguments(step: Any) -> str:
    fields = [(name, step.model_fields[name]) for name in step.arguments()]
    return ", ".join(name if field.is_required() else f"{name}={field.get_default()!r}" for name, field in fields)
