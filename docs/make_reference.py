"""Print docs/reference.md, from the docstrings. `make reference` runs this."""

import inspect
import re

import fedmeld as fm
from fedmeld.cli.steps import catalogue

CALLS = ("aggregate", "Strategy", "Server", "Update", "Report", "Keep", "Client", "simulate", "Run", "compare")
CALLS += ("Comparison", "Cohort", "Context")


def prose(thing):
    """A docstring as Markdown, with its arguments as a list."""
    text, _, arguments = inspect.cleandoc(thing.__doc__ or "").partition("\nArgs:\n")
    items = re.sub(r"^    (\w+): ", r"- `\1`: ", re.sub(r"\n {8}", " ", arguments), flags=re.MULTILINE)
    return f"{text.strip()}\n\n{items}".strip()


def signature(function):
    kept = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return str(inspect.Signature(kept))


def members(kind):
    fields = re.findall(r'^ +(?:self\.)?([a-z]\w*):.*\n +"""([^"\n]+)', inspect.getsource(kind), re.MULTILINE)
    yield from (f"`{name}`: {summary}" for name, summary in fields)
    for name in vars(kind):
        member = getattr(kind, name)
        if not name.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)) and member.__doc__:
            call = signature(member) if inspect.isroutine(member) else ""
            yield f"`{name}{call}`: " + prose(member).replace("\n", "\n  ").replace("\n  \n", "\n\n")


def reference():
    yield "# Reference"
    yield "`make reference` writes this page from the docstrings."
    yield "## Calls and classes"
    for name in CALLS:
        thing = getattr(fm, name)
        yield f"### `fm.{name}`"
        if name not in ("Report", "Run", "Comparison", "Cohort", "Context"):
            yield f"```py\nfm.{name}{signature(thing)}\n```"
        yield prose(thing)
        if inspect.isclass(thing):
            yield "\n".join(f"- {line}" for line in members(thing))
    for title, entries in catalogue().items():
        yield f"## {title.capitalize()}s"
        for kind in entries:
            if kind.__module__.startswith("fedmeld."):
                yield f"### `{kind.name}({kind.usage()})`".replace("()", "")
                yield prose(kind)


def page():
    return "\n\n".join(filter(None, reference())) + "\n"


if __name__ == "__main__":
    print(page(), end="")
