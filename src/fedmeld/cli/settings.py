"""An experiment's settings as flags, and as a TOML file."""

import inspect
import re
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from fedmeld.errors import InvalidValueError
from fedmeld.simulation.setup import REPEATED, Experiment, flag_of

Inputs = Annotated[
    list[str] | None, typer.Argument(metavar="[FILE.toml] [DATA]...", help="Settings, which flags override, and data.")
]
LARGEST_FILE_BYTES = 1 << 20


def with_flags[Command: Callable[..., None]](kind: type[Experiment]) -> Callable[[Command], Command]:
    """Give a command a flag for each described setting, which it takes as `**flags`. They come as text."""

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        flags = []
        for name, field in kind.model_fields.items():
            if field.description:
                default = ",".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
                spellings = dict.fromkeys([flag_of(name), f"--{name.replace('_', '-')}"])
                note = "" if default in (None, "") else f"  [default: {default}]"
                option = typer.Option(None, *spellings, metavar="VALUE", help=field.description + note)
                annotation = list[str] | None if name in REPEATED else str | None
                flags.append(inspect.Parameter(name, own[0].kind, default=option, annotation=annotation))
        command.__signature__ = inspect.Signature([own[0], *flags, *own[1:]])  # type: ignore[attr-defined]
        return command

    return decorate


def gathered[Kind: Experiment](
    kind: type[Kind], inputs: Sequence[str] | None, flags: dict[str, Any], imports: Sequence[str]
) -> Kind:
    files = [item for item in inputs or () if item.lower().endswith(".toml")]
    data = [item for item in inputs or () if item not in files] + (flags.get("data") or [])
    settings: dict[str, Any] = {}
    for file in files:
        settings |= _read(Path(file), kind, imports)
    settings |= {name: value for name, value in (flags | {"data": data}).items() if value not in (None, [])}
    if isinstance(settings.get("data"), list) and len(settings["data"]) == 1:
        settings["data"] = settings["data"][0]
    if kind.name == "simulate" and "," in str(flags.get("attackers")):
        settings["attackers"] = [name.strip() for name in flags["attackers"].split(",") if name.strip()]
    return kind(**settings)


def _read(path: Path, kind: type[Experiment], imports: Sequence[str]) -> dict[str, Any]:
    try:
        if path.stat().st_size > LARGEST_FILE_BYTES:
            raise ValueError(f"it is over the limit of {LARGEST_FILE_BYTES:,} bytes")
        content = tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeError:
        raise InvalidValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"{path} is not valid TOML: {error}.") from None
    if not content or "" in content.values():
        raise InvalidValueError(f"{path} is empty, or has an empty setting.")
    if isinstance(content.get(kind.name), dict):
        content = content.pop(kind.name) | {key: value for key, value in content.items() if not isinstance(value, dict)}
    settings = {key.lower().replace("-", "_"): value for key, value in content.items()}
    if len(settings) < len(content):
        raise InvalidValueError(f"{path} gives a setting twice, in different spellings.")
    for key in {"data", "test"}.intersection(settings):
        given = settings[key]
        settings[key] = [_beside(path, item) for item in given] if isinstance(given, list) else _beside(path, given)
    factory = re.fullmatch(r"([\w.]+):.*", str(settings.get("model")))
    if factory and factory[1] not in (Path(module).stem if module.endswith(".py") else module for module in imports):
        raise InvalidValueError(
            f"{path} names code in {factory[1]}, and a file imports nothing. Add --import {factory[1]}."
        )
    return settings


def _beside(file: Path, item: Any) -> Any:
    """A path in a file is relative to that file. A data set's name stays as it is."""
    if not isinstance(item, str) or (re.fullmatch(r"[\w-]+ *(\(.*\))?", item) and not (file.parent / item).exists()):
        return item
    return str(file.parent / Path(item).expanduser())
