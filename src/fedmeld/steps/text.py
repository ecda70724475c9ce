"""Reading the text form of steps, such as `nnm(f=2), trimmed_mean(f=2)`. Nothing is evaluated."""

import ast
import re
from typing import Any

from fedmeld.errors import StrategyError, suggestion
from fedmeld.steps.base import REGISTRY, Step, simplified

LONGEST = 1_000_000

PRESETS = {"robust": "arc, nnm, trimmed_mean", "few_sites": "gate, mean"}
"""Names that stand for several steps."""

_HYPHEN_OUTSIDE_QUOTES = re.compile(r"""("(?:\\.|[^"\\])*+"?|'(?:\\.|[^'\\])*+'?)|(?<=[A-Za-z])-(?=[A-Za-z])""")
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}


def parse_steps(text: str) -> list[Step]:
    if len(text) > LONGEST:
        raise StrategyError(f"A strategy's text may have at most {LONGEST:,} characters.")
    source = _HYPHEN_OUTSIDE_QUOTES.sub(lambda match: match[1] or "_", text)
    try:
        tree = ast.parse(f"[{source}\n]", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        tree = None
    if not isinstance(tree, ast.List) or not tree.elts:
        raise _unreadable(text)
    return [step for node in tree.elts for step in _steps(node, text)]


def _unreadable(text: str) -> StrategyError:
    return StrategyError(f"Cannot read the strategy {text!r:.80}. Write steps with commas, as in 'nnm(f=2), median'.")


def _steps(node: ast.expr, text: str) -> list[Step]:
    call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
    if not isinstance(call.func, ast.Name):
        raise _unreadable(text)
    name = call.func.id
    for preset, meaning in PRESETS.items():
        if simplified(preset) == simplified(name):
            if call.args or call.keywords:
                raise StrategyError(f"The preset {preset} takes no arguments. Write out its steps: {meaning}.")
            return parse_steps(meaning)
    kind = REGISTRY.get(simplified(name))
    if kind is None:
        known = [*PRESETS, *(word for step in REGISTRY.values() for word in (step.name, *step.aliases))]
        raise StrategyError(
            f"There is no step called {name!r}.{suggestion(name, known)} "
            "`fedmeld list` shows all; a step of your own is found once its module is imported."
        )
    spellings = {simplified(argument): argument for argument in kind.arguments()}
    settings = {}
    for keyword in call.keywords:
        argument = spellings.get(simplified(keyword.arg or ""), keyword.arg)
        if argument is None or argument in settings:
            raise _unreadable(text)
        settings[argument] = _value(keyword.value, kind)
    return [kind(*(_value(argument, kind) for argument in call.args), **settings)]


def _value(node: ast.expr, kind: type[Step]) -> Any:
    if isinstance(node, ast.Name) and node.id.lower() in _CONSTANTS:
        return _CONSTANTS[node.id.lower()]
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        raise StrategyError(f"The arguments of {kind.name} must be plain values; put names in quotes.") from None
