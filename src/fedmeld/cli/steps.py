"""`fedmeld list`."""

import inspect

from fedmeld.cli.console import AsJson, Imports, import_modules, print_json, print_table
from fedmeld.specs.base import Spec


def catalogue() -> dict[str, list[type[Spec]]]:
    """Everything that has a text form, by its kind."""
    from fedmeld.data.bundled import Dataset
    from fedmeld.simulation import backdoors  # noqa: F401  (registers them)
    from fedmeld.simulation.attacks import Attack
    from fedmeld.simulation.models.choice import Architecture
    from fedmeld.simulation.partitions import Partition
    from fedmeld.strategy import SLOTS

    others: list[type[Spec]] = [Attack, Partition, Dataset, Architecture]
    roots: list[tuple[type[Spec], str]] = [*SLOTS.items(), *((root, root.family.noun) for root in others)]
    return {title: [kind for kind in root.family.kinds() if issubclass(kind, root)] for root, title in roots}


def list_steps(imports: Imports = None, as_json: AsJson = False) -> None:
    """Show every step and preset that a strategy can hold, and what a simulation can name."""
    from fedmeld.steps.base import PRESETS

    import_modules(imports)
    rows = [
        (title, kind.name, kind.usage(), inspect.cleandoc(kind.__doc__ or "").partition("\n")[0])
        for title, kinds in catalogue().items()
        for kind in kinds
    ] + [("preset", name, "", meaning) for name, meaning in PRESETS.items()]
    headers = ("kind", "name", "arguments", "summary")
    if as_json:
        print_json([dict(zip(headers, row, strict=True)) for row in rows])
    else:
        print_table(headers, rows)
