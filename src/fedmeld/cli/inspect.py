"""`fedmeld inspect`."""

import math
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from fedmeld.cli.console import AsJson, Buffers, Frozen, Trained, print_json, print_table, say
from fedmeld.cli.runs import show_run
from fedmeld.errors import InvalidValueError, ModelError, listing


def inspect(
    path: Annotated[Path, typer.Argument(help="A model's file or folder, or a run's checkpoint folder.")],
    buffers: Buffers = None,
    frozen: Frozen = None,
    trained: Trained = None,
    last: Annotated[int, typer.Option(min=0, help="How many of a run's rounds to show.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Show how each of a model's tensors is merged, or a run's strategy, rounds, rejections and privacy spent."""
    if _is_model(path):
        description = _describe(path, buffers, frozen, trained)
        (print_json if as_json else _print_model)(description)
    elif buffers or frozen or trained:
        raise InvalidValueError("--buffers, --frozen and --trained apply to a model. A run keeps the roles it has.")
    else:
        show_run(path, last, as_json)


def _is_model(path: Path) -> bool:
    from fedmeld.checkpoints.folder import RUN, rounds_in
    from fedmeld.files.folders import weights_name

    if not path.is_dir():
        return path.exists() or bool(path.suffix)
    try:
        return not (path / RUN).exists() and not rounds_in(path) and bool(weights_name(path))
    except ModelError:
        return any(path.glob("*config.json"))


def _describe(path: Path, *patterns: list[str] | None) -> dict[str, Any]:
    from fedmeld.files.disk import Spool
    from fedmeld.files.models import read_flat
    from fedmeld.models.containers import carried
    from fedmeld.models.layout import Layout
    from fedmeld.models.naming import listed
    from fedmeld.models.roles import Declared, doubtful, roles_of

    declared = Declared(*map(listed, patterns))
    try:
        model = read_flat(path, Spool())
        layout = Layout.of(model, roles_of(model, declared))
    except ModelError as error:
        raise ModelError(f"Model {str(path)!r}: {error}.") from error.__cause__
    ties = dict(layout.roles.ties)
    tensors = [
        {"name": name, "shape": list(tensor.shape), "dtype": tensor.dtype.name, "role": layout.role(index)}
        | ({"tied_to": ties[name]} if name in ties else {})
        for index, (name, tensor) in enumerate(zip(model.names, model.tensors, strict=True))
    ]
    unsure = doubtful(model, declared, layout.roles)
    return {"tensors": tensors, "carried": list(carried(model.container)), "doubtful": unsure, "d": layout.merged_size}


def _print_model(description: dict[str, Any]) -> None:
    rows, counts, sizes = [], Counter[str](), Counter[str]()
    for tensor in description["tensors"]:
        role = f"tied to {tensor['tied_to']}" if "tied_to" in tensor else tensor["role"]
        rows.append((tensor["name"], tuple(tensor["shape"]), tensor["dtype"], role))
        counts[tensor["role"]] += 1
        sizes[tensor["role"]] += math.prod(tensor["shape"])
    print_table(
        ["name", "shape", "dtype", "role"], [*rows, *((name, "", "", "carried") for name in description["carried"])]
    )
    say("")
    print_table(["role", "tensors", "values"], [(role, f"{n:,}", f"{sizes[role]:,}") for role, n in counts.items()])
    say(f"d = {description['d']:,} values go through the strategy.")
    if unsure := description["doubtful"]:
        say(f"{listing(unsure)} may be BatchNorm's variance. An optimiser or privacy needs --buffers or --trained.")
