"""Writing a report's page, tables and figures. Users' names stay text in each."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fedmeld import __version__
from fedmeld.errors import printable
from fedmeld.files.atomic import replacing
from fedmeld.report.svg import Figure

PAGE = "report.html"

_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "±": r"$\pm$", "ε": r"$\varepsilon$", "′": "$'$", "–": "--",
}  # fmt: skip


class Verdict(NamedTuple):
    headline: str
    sentences: list[str]
    lines: dict[str, str]
    """What to paste, by where."""


def page(template: str, **content: Any) -> str:
    environment = Environment(
        loader=PackageLoader("fedmeld.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
    )
    return environment.get_template(template).render(content, version=__version__)


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, str):  # a spreadsheet would run these as formulas
            return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)
        return None if isinstance(value, float) and math.isnan(value) else value

    columns, buffer = list(dict.fromkeys(name for row in rows for name in row)), io.StringIO()
    csv.writer(buffer).writerows([map(cell, columns), *([cell(row.get(name)) for name in columns] for row in rows)])
    return buffer.getvalue()


def as_latex(headers: Sequence[str], *groups: Iterable[Sequence[str]]) -> str:
    """A booktabs table, with a rule between the groups of rows."""

    def lines(rows: Iterable[Sequence[str]]) -> str:
        escaped = ([printable(cell).translate(str.maketrans(_LATEX)) for cell in row] for row in rows)
        return "".join(" & ".join(row) + " \\\\\n" for row in escaped)

    body = "\\midrule\n".join(map(lines, ([headers], *groups)))
    return f"\\begin{{tabular}}{{l{'r' * (len(headers) - 1)}}}\n\\toprule\n{body}\\bottomrule\n\\end{{tabular}}\n"


def write_all(folder: Path, texts: Mapping[str, str], figures: Mapping[str, Figure]) -> Path:
    """Gives the page's path."""
    (folder / "figures").mkdir(parents=True, exist_ok=True)
    drawn = {
        f"figures/{re.sub(r'[^a-z0-9.]+', '-', name.lower()).strip('-')[:100]}.svg": f for name, f in figures.items()
    }
    for name, content in {**{name: figure.svg() for name, figure in drawn.items()}, **texts}.items():
        with replacing(folder / name) as temporary:
            temporary.write_bytes(content.encode())
    return folder / PAGE
