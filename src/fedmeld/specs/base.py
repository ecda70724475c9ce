"""What all specs share: validation, printing, and a registry of names for each family."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedmeld.errors import InvalidValueError, suggestion

Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
NotNegative = Annotated[float, Field(ge=0)]
Beta = Annotated[float, Field(ge=0, lt=1)]


def setting(default: Any, description: str) -> Any:
    return Field(default=default, description=description)


def checked_count(name: str, value: object, least: int = 1, most: float = float("inf")) -> int:
    if not isinstance(value, (int, Integral)) or not least <= int(value) <= most:
        raise InvalidValueError(f"{name} must be a whole number from {least} up, not {value!r:.40}.")
    return int(value)


def simplified(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


@dataclass(frozen=True, eq=False)
class Family:
    """Specs that can stand in one another's place."""

    noun: str
    example: str
    presets: Mapping[str, str] = field(default_factory=dict)
    """Names that stand for a longer text."""
    members: dict[str, type["Spec"]] = field(default_factory=dict)
    """By their names as `simplified` spells them."""

    definitions: list[str] = field(default_factory=list)
    """Every name that has been registered, once for each time."""

    def kinds(self) -> list[type["Spec"]]:
        return list(dict.fromkeys(self.members.values()))


class Validated(BaseModel):
    """Frozen settings, whose errors are ours and name the cause."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    name: ClassVar[str]
    error: ClassVar[type[InvalidValueError]] = InvalidValueError

    def __init__(self, *values: Any, **settings: Any) -> None:
        kind = type(self)
        positions = kind.arguments()
        if len(values) > len(positions) or not settings.keys().isdisjoint(positions[: len(values)]):
            raise kind.error(f"{kind.name} takes {', '.join(positions) or 'no arguments'}, each at most once.")
        try:
            super().__init__(**dict(zip(positions, values, strict=False)), **settings)
        except ValidationError as error:
            raise kind.error(_explain(kind, error.errors()[0])) from None

    @classmethod
    def arguments(cls) -> list[str]:
        """Its fields in positional order: a class's own come before those it inherits."""
        fields = cls.__pydantic_fields__
        declared = (name for kind in cls.__mro__ for name in inspect.get_annotations(kind) if name in fields)
        return list(dict.fromkeys(declared))


class Spec(Validated):
    """Defining a subclass registers it in its family, under its `name`: by default the class's in snake case."""

    family: ClassVar[Family]
    aliases: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        if inspect.isabstract(cls) or cls.__name__.startswith("_") or "family" in vars(cls):
            return
        for key in map(simplified, (cls.name, *vars(cls).get("aliases", ()))):
            holder = cls.family.members.get(key, cls)
            # The same module may define it again: a notebook cell is often run twice.
            if holder.__module__ != cls.__module__:
                raise cls.error(f"The name {cls.name!r} is taken in {holder.__module__}; choose another.")
            cls.family.members[key] = cls
            cls.family.definitions.append(key)

    @classmethod
    def usage(cls) -> str:
        """Its arguments, with their defaults."""
        fields = [(name, cls.__pydantic_fields__[name]) for name in cls.arguments()]
        return ", ".join(name if field.is_required() else f"{name}={field.get_default()!r}" for name, field in fields)

    def text(self, defaults: bool = False) -> str:
        """Its text, with or without the arguments left at their defaults."""
        given = self.model_dump(mode="json", exclude_defaults=not defaults)
        settings = ", ".join(f"{name}={given[name]!r}" for name in self.arguments() if name in given)
        return f"{self.name}({settings})" if settings else self.name

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return type(self).__name__ + (self.text().removeprefix(self.name) or "()")

    def __hash__(self) -> int:
        return hash((type(self), *(value for value in vars(self).values() if isinstance(value, int | float | str))))


def _explain(kind: type[Validated], error: Mapping[str, Any]) -> str:
    argument = ".".join(map(str, error["loc"][:1]))
    if error["type"] == "extra_forbidden":
        takes = f" It takes {', '.join(kind.arguments()) or 'none'}."
        return f"{kind.name} has no argument {argument!r}.{suggestion(argument, kind.arguments()) or takes}"
    if error["type"] == "missing":
        return f"{kind.name} needs the argument {argument}."
    problem = re.sub(r"^(Value error, |Input )", "", error["msg"])
    return f"{kind.name}: {argument} {problem}, not {error['input']!r:.60}." if argument else f"{kind.name}: {problem}."
