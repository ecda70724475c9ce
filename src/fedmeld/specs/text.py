"""Reading the text form of specs, such as `nnm(f=2), trimmed_mean(f=2)`. Nothing is evaluated."""

import ast
import re
from typing import Any, cast

from fedmeld.errors import InvalidValueError, suggestion
from fedmeld.specs.base import Spec, simplified

LONGEST = 1_000_000

_HYPHEN_OUTSIDE_QUOTES = re.compile(r"""("(?:\\.|[^"\\])*+"?|'(?:\\.|[^'\\])*+'?)|(?<=[A-Za-z])-(?=[A-Za-z])""")
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}


def parse[Kind: Spec](text: str, kind: type[Kind]) -> list[Kind]:
    """The members of that kind's family which the text lists."""
    family = kind.family
    if len(text) > LONGEST:
        raise kind.error(f"The text of {family.noun}s may have at most {LONGEST:,} characters.")
    source = _HYPHEN_OUTSIDE_QUOTES.sub(lambda match: match[1] or "_", text)
    try:
        tree = ast.parse(f"[{source}\n]", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        tree = None
    if not isinstance(tree, ast.List) or not tree.elts:
        raise _unreadable(text, kind)
    return [spec for node in tree.elts for spec in _specs(node, text, kind)]


def one[Kind: Spec](given: object, kind: type[Kind]) -> Kind:
    """A spec of that kind, from itself or its text."""
    found = parse(given, kind) if isinstance(given, str) else [given]
    if len(found) != 1 or not isinstance(found[0], kind):
        raise kind.error(f"Give one {kind.family.noun}, such as {kind.family.example!r}, not {given!r:.60}.")
    return found[0]


def _unreadable(text: str, kind: type[Spec]) -> InvalidValueError:
    return kind.error(f"Cannot read {text!r:.80}. Write {kind.family.noun}s as in {kind.family.example!r}.")


def _specs[Kind: Spec](node: ast.expr, text: str, root: type[Kind]) -> list[Kind]:
    family, call = root.family, node if isinstance(node, ast.Call) else ast.Call(node, [], [])
    if not isinstance(call.func, ast.Name):
        raise _unreadable(text, root)
    name = call.func.id
    for preset, meaning in family.presets.items():
        if simplified(preset) == simplified(name):
            if call.args or call.keywords:
                raise root.error(f"The preset {preset} takes no arguments. Write it out: {meaning}.")
            return parse(meaning, root)
    kind = family.members.get(simplified(name))
    if kind is None:
        known = [*family.presets, *(word for spec in family.kinds() for word in (spec.name, *spec.aliases))]
        raise root.error(
            f"There is no {family.noun} called {name!r:.60}.{suggestion(name, known)} "
            "`fedmeld list` shows all; one of your own is found once its module is imported."
        )
    spellings = {simplified(argument): argument for argument in kind.arguments()}
    settings = {}
    for keyword in call.keywords:
        argument = spellings.get(simplified(keyword.arg or ""), keyword.arg)
        if argument is None or argument in settings:
            raise _unreadable(text, root)
        settings[argument] = _value(keyword.value, kind)
    return [cast(Kind, kind(*(_value(argument, kind) for argument in call.args), **settings))]


def _value(node: ast.expr, kind: type[Spec]) -> Any:
    if isinstance(node, ast.Name) and node.id.lower() in _CONSTANTS:
        return _CONSTANTS[node.id.lower()]
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        raise kind.error(f"The arguments of {kind.name} must be plain values; put names in quotes.") from None
