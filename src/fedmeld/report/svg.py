"""Just enough SVG. The same figures go into the page and into papers, with no script or library."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from fedmeld.errors import printable

INK, MUTED, GRID = "#1c2430", "#667085", "#e4e7ec"
LETTER = 6.6
"""About how wide a character is."""


def element(name: str, /, *children: object, **attributes: object) -> Markup:
    """Children that are not elements, and all attributes, stay text."""
    written = Markup().join(
        Markup(' {}="{}"').format(
            key.replace("_", "-"), f"{value:.1f}" if isinstance(value, float) else printable(value)
        )
        for key, value in attributes.items()
    )
    content = Markup().join(child if isinstance(child, Markup) else printable(child) for child in children)
    return Markup("<{0}{1}>{2}</{0}>").format(name, written, content)


def shortened(words: str, most: int) -> str:
    return words if len(words) <= most else words[: most - 1] + "…"


def text(x: float, y: float, words: str, anchor: str = "start", most: int = 200, **style: object) -> Markup:
    """Text centred on y. If it is cut, hovering shows it whole."""
    whole = [element("title", words)] if len(words) > most else []
    return element("text", shortened(words, most), *whole, x=x, y=y + 4, text_anchor=anchor, **style)


def box(x: float, y: float, width: float, height: float, fill: str, *children: Markup, **style: object) -> Markup:
    return element("rect", *children, x=x, y=y, width=width, height=height, fill=fill, **style)


def blend(stops: Sequence[str], position: float) -> str:
    """The colour that far, from 0 to 1, along evenly spaced colours."""
    channels = np.array([list(bytes.fromhex(stop[1:])) for stop in stops]).T
    return "#" + bytes(round(np.interp(position, np.linspace(0, 1, len(stops)), c)) for c in channels).hex()


def ticks(low: float, high: float, count: int = 4) -> list[float]:
    """Round numbers between the two."""
    rough = (high - low) / count
    step = next(s for factor in (1, 2, 5, 10) if (s := factor * 10 ** math.floor(math.log10(rough))) >= rough)
    return [k * step for k in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]


class Figure(NamedTuple):
    title: str
    width: float
    height: float
    parts: Sequence[Markup]

    def svg(self) -> Markup:
        return element(
            "svg", *self.parts, xmlns="http://www.w3.org/2000/svg", width=self.width, height=self.height,
            viewBox=f"0 0 {self.width:.1f} {self.height:.1f}", role="img", aria_label=self.title, fill=INK,
            font_family="system-ui, Helvetica, Arial, sans-serif", font_size=12,
        )  # fmt: skip


def sheet(title: str, figures: Sequence[Figure], width: float) -> Figure:
    """Figures side by side, in as many rows as that width needs."""
    parts, x, y, bottom, right = [], 0.0, 0.0, 0.0, 0.0
    for figure in figures:
        if x and x + figure.width > width:
            x, y = 0.0, bottom + 6
        parts.append(element("g", *figure.parts, transform=f"translate({x:.1f} {y:.1f})"))
        x, bottom, right = x + figure.width + 12, max(bottom, y + figure.height), max(right, x + figure.width)
    return Figure(title, right, bottom, parts)
