"""Reading a pickle as data. Nothing that it names is imported or called, so each object comes back as a `Record`.

The standard library parses the instructions. Its unpickler is not used, since even a restricted one can be made to
hash, compare or allocate without bound.
"""

import pickletools
from dataclasses import dataclass, field
from typing import IO, Any

from fedmeld.errors import ModelError

MOST_INSTRUCTIONS = 4_000_000
_LONGEST_KEY = 1000
_LITERALS = frozenset({
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT",
    "STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8",
    "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8", "NONE",
})  # fmt: skip
PERSISTENT = "a persistent id"


@dataclass(slots=True, eq=False, repr=False)
class Record:
    """How an object would be made, or with no `arguments`, a class or function itself."""

    kind: str
    """The class or function, such as `collections.OrderedDict`."""
    arguments: Any = None
    state: Any = None
    entries: dict[Any, Any] = field(default_factory=dict)
    """What would be put into it, if it is a kind of dict."""


OPAQUE = Record("an object")
"""The key of each entry whose own key is not a short text or a small integer."""


def key_of(value: Any) -> Any:
    """Other keys could take for ever to hash or compare."""
    short = len(value) <= _LONGEST_KEY if type(value) is str else isinstance(value, int) and value.bit_length() < 64
    return value if short else OPAQUE


def _call(function: Any, arguments: Any) -> Record:
    if type(function) is not Record or type(arguments) is not tuple:
        raise ValueError("its pickle calls what is no function")
    return Record(function.kind if function.arguments is None else OPAQUE.kind, arguments)


def _named(module: str, name: str) -> Record:
    return Record(f"{module[:100]}.{name[:100]}" if type(module) is type(name) is str else OPAQUE.kind)


def _update(target: Any, items: list[Any]) -> None:
    entries = target.entries if type(target) is Record else target
    if type(entries) is not dict:
        raise ValueError("its pickle fills what is no dict")
    entries.update(zip(map(key_of, items[::2]), items[1::2], strict=True))


def load(stream: IO[bytes], references: list[Record] | None = None) -> Any:
    """The next pickle in the stream. It may hold cycles, and refer to one object any number of times.

    Each persistent id is also added to `references`.
    """
    stack: list[Any] = []
    marked: list[list[Any]] = []
    memo: dict[int, Any] = {}
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        if count > MOST_INSTRUCTIONS:
            raise ModelError(f"its pickle has more than the limit of {MOST_INSTRUCTIONS:,} instructions")
        if (name := opcode.name) in _LITERALS:
            stack.append(argument)
            continue
        if pickletools.markobject in opcode.stack_before:
            items, stack = stack, marked.pop()
        match name:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                memo[key_of(argument)] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(memo[key_of(argument)])
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case "MARK":
                marked.append(stack)
                stack = []
            case "TUPLE":
                stack.append(tuple(items))
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple([stack.pop() for _ in opcode.stack_before][::-1]))
            case "REDUCE" | "NEWOBJ":
                stack.append(_call(stack.pop(-2), stack.pop()))
            case "NEWTRUE" | "NEWFALSE":
                stack.append(name == "NEWTRUE")
            case "BINPERSID":
                stack.append(Record(PERSISTENT, stack.pop()))
                if references is not None:
                    references.append(stack[-1])
            case "GLOBAL":
                stack.append(_named(*str(argument).split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(_named(stack.pop(-2), stack.pop()))
            case "NEWOBJ_EX":
                stack[-3:] = [_call(stack[-3], stack[-2])]
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "EMPTY_DICT":
                stack.append({})
            case "SETITEM" | "SETITEMS":
                items = [stack.pop(-2), stack.pop()] if name == "SETITEM" else items
                _update(stack[-1], items)
            case "EMPTY_LIST":
                stack.append([])
            case "APPEND" | "APPENDS":
                items = [stack.pop()] if name == "APPEND" else items
                if type(stack[-1]) is list:
                    stack[-1] += items
            case "EMPTY_SET" | "FROZENSET":
                stack.append(Record("builtins.set", ()))
            case "POP":
                stack.pop()
            case "PROTO" | "FRAME" | "ADDITEMS" | "POP_MARK" | "STOP":
                pass
            case _:
                raise ValueError(f"its pickle has the instruction {name}")
    return stack.pop()
