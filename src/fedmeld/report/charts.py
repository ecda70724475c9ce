"""The report's four kinds of chart."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedmeld.report.svg import GRID, INK, LETTER, MUTED, Figure, blend, box, element, text, ticks

Format = Callable[[float], str]

# Okabe and Ito's colours, which the colour-blind can tell apart, and three more.
_COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#333333",
    "#882255",
    "#999933",
    "#aaaaaa",
)
_BAD_TO_GOOD = ("#d6604d", "#f4a582", "#fbeee4", "#b7d8ea", "#5ba3cf")
_REJECTED, _ABSENT = "#b42318", "#f2f4f7"
_SCALES = {  # the upper end of each shade, and its words
    "influence": (
        (0.1, "#f79009", "almost none"), (0.5, "#fedf89", "under half"), (2, "#c5dcef", "about even"),
        (math.inf, "#2f7ab8", "over double"),
    ),
    "norm": (
        (0.2, "#7a5af8", "under a fifth"), (2, "#c5dcef", "usual"), (3, "#fedf89", "over double"),
        (math.inf, "#f79009", "over triple"),
    ),
}  # fmt: skip
_MOST_LETTERS = 34
_MOST_POINTS = 400


class Line(NamedTuple):
    style: int
    runs: Sequence[Sequence[Sequence[float]]]
    """Points (x, y) for each seed. The line is their mean, and the band their range."""


def _margin(labels: Sequence[str]) -> float:
    return min(max(map(len, labels), default=0), _MOST_LETTERS) * LETTER + 14


def _stroke(style: int) -> dict[str, object]:
    dashes = ("none", "6 3", "2 2")[style // len(_COLOURS) % 3]
    return {"stroke": _COLOURS[style % len(_COLOURS)], "stroke_dasharray": dashes, "stroke_width": 1.8, "fill": "none"}


def line_key(style: int, label: str) -> Figure:
    sample = element("path", d="M0 9H20", **_stroke(style) | {"stroke_width": 3})
    return Figure(label, 26 + _margin([label]), 18, [sample, text(26, 9, label, most=_MOST_LETTERS)])


def _swatch(colour: str, label: str, **style: object) -> Figure:
    return Figure(
        label, 12 + _margin([label]), 18, [box(1, 3, 12, 12, colour, **style), text(17, 9, label, most=_MOST_LETTERS)]
    )


def curves(
    title: str, lines: Sequence[Line], shown: Format, span: tuple[float, float] | None = None, axis: str = "round"
) -> Figure:
    """Values by round, or along another axis. Those outside `span` are drawn at its edge."""
    width, height, left, top, right, bottom = 330, 220, 52, 26, 320, 184
    points = np.array([point for line in lines for run in line.runs for point in run] or [(1, 0)], float)
    low, high = span or (points[:, 1].min(), points[:, 1].max())
    pad = (high - low) / 25 or abs(high) / 10 or 1
    low, high, last = low - pad, high + pad, max(points[:, 0].max(), 1)

    def at(x: float, y: float) -> tuple[float, float]:
        return float(np.interp(x, (0, last), (left, right))), float(np.interp(y, (low, high), (bottom, top)))

    def path(xs: Sequence[float], ys: Sequence[float]) -> str:
        return "M" + "L".join("{:.1f} {:.1f}".format(*at(x, y)) for x, y in zip(xs, ys, strict=True))

    parts = [
        text(left, 10, title, most=40, font_weight=600),
        text((left + right) / 2, 212, axis, "middle", fill=MUTED),
    ]
    for y in ticks(low, high, 6):
        parts.append(element("path", d=path((0, last), (y, y)), stroke=GRID))
        parts.append(text(left - 6, at(0, y)[1], shown(y), "end", fill=MUTED))
    parts += [
        text(at(x, 0)[0], 196, f"{x:g}", "middle", fill=MUTED)
        for x in ticks(0, last, 5)
        if x == round(x) or axis != "round"
    ]
    for style, runs in reversed(lines):
        by_round = defaultdict(list)
        for x, y in (point for run in runs for point in run):
            by_round[x].append(y)
        xs = sorted(by_round)[:: -math.ceil(len(by_round) / _MOST_POINTS) or 1][::-1]
        lowest, mean, highest = ([float(f(by_round[x])) for x in xs] for f in (np.min, np.mean, np.max))
        if len(runs) > 1 and xs:
            band = path(xs + xs[::-1], lowest + highest[::-1])
            parts.append(element("path", d=band, fill=_stroke(style)["stroke"], opacity="0.13"))
        if xs:  # the round cap shows a lone point
            parts.append(element("path", d=path(xs, mean) + "h0", stroke_linecap="round", **_stroke(style)))
    return Figure(title, width, height, parts)


def heat_map(
    title: str, values: Mapping[str, Mapping[str, float]], shown: Format, worst: float, best: float, sign: int
) -> Figure:
    """A row for each strategy, whose worst value is framed."""
    columns = list(next(iter(values.values())))
    left, cell, row_height = _margin(list(values)), min(max(_margin(columns), 64), 112), 30
    parts = [
        text(left + (k + 0.5) * cell, 12, name, "middle", int(cell / LETTER) - 1, fill=MUTED)
        for k, name in enumerate(columns)
    ]
    for row, (label, cells) in enumerate(values.items()):
        y, least = 26 + row * row_height, min(cells, key=lambda name: np.nan_to_num(sign * cells[name], nan=np.inf))
        parts.append(text(left - 10, y + row_height / 2, label, "end", _MOST_LETTERS))
        for k, (name, value) in enumerate(cells.items()):
            known = not math.isnan(value)
            colour = blend(_BAD_TO_GOOD, np.clip((value - worst) / (best - worst or 1), 0, 1)) if known else _ABSENT
            frame = {"stroke": INK, "stroke_width": 1.5} if name == least and known else {}
            parts.append(box(left + k * cell + 1.5, y + 1.5, cell - 3, row_height - 3, colour, rx=3, **frame))
            parts.append(
                text(left + (k + 0.5) * cell, y + row_height / 2, shown(value) if known else "failed", "middle")
            )
    return Figure(title, left + cell * len(columns) + 2, 28 + row_height * len(values), parts)


def label_mix(counts: Mapping[str, Sequence[int]], classes: Sequence[str]) -> tuple[Figure, list[Figure]]:
    """A bar for each client, as long as its rows, and the key."""
    kinds = len(next(iter(counts.values())))
    ramp = not classes or kinds > len(_COLOURS)
    colours = (
        [blend(("#fde725", "#21918c", "#440154"), k / max(kinds - 1, 1)) for k in range(kinds)] if ramp else _COLOURS
    )
    left, row_height, longest = _margin(list(counts)), 15, max(map(sum, counts.values()))
    parts = []
    for row, (name, mix) in enumerate(counts.items()):
        y, edges = row * row_height, left + np.cumsum([0, *mix]) * 400 / longest
        parts.append(text(left - 8, y + 7, name, "end", _MOST_LETTERS, font_size=11))
        parts += [
            box(edges[k], y + 1, edges[k + 1] - edges[k], row_height - 3, colours[k])
            for k in range(kinds)
            if edges[k + 1] - edges[k] > 0.05
        ]
        parts.append(text(edges[-1] + 6, y + 7, f"{sum(mix):,}", fill=MUTED, font_size=11))
    names = classes or ["lowest tenth", *[""] * (kinds - 2), "highest tenth"]
    key = [_swatch(colours[k], names[k]) for k in ((0, kinds - 1) if ramp else range(kinds))]
    return Figure("Each client's labels", left + 460, row_height * len(counts) + 2, parts), key


def client_rounds(timeline: Mapping[str, Any], kind: str, marked: Sequence[str] = ()) -> tuple[Figure, list[Figure]]:
    """Clients × rounds of "influence" or "norm", and the key. Suspects are framed, and `marked` are known attackers."""
    clients, rounds, scale = timeline["clients"], timeline["rounds"], _SCALES[kind]
    labels = [client["name"] + " (attacker)" * (client["name"] in marked) for client in clients]
    left, row_height, cell = max(_margin(labels), 52), 16, min(560 / len(rounds), 28)
    right, shapes = left + cell * len(rounds), defaultdict[str, list[str]](list)
    parts, frames = [box(left, 0, right - left, row_height * len(clients), _ABSENT)], []
    for row, (client, label) in enumerate(zip(clients, labels, strict=True)):
        suspect = client.get("suspect")  # a comparison in format 1 has none
        y, weight = row * row_height, 700 if suspect or client["name"] in marked else 400
        parts.append(text(left - 8, y + 8, label, "end", _MOST_LETTERS, font_size=11, font_weight=weight))
        for column, (value, rejected) in enumerate(
            zip(client["series"][kind], client["series"]["rejected"], strict=True)
        ):
            if rejected is not None:
                shade = next(colour for end, colour, _ in scale if (value or 0) <= end)
                shape = f"M{left + column * cell:.1f} {y + 1}h{cell - 0.6:.1f}v14h{0.6 - cell:.1f}z"
                shapes[_REJECTED if rejected else shade].append(shape)
        note = "" if client[kind] is None else f"{client[kind]:.2g}×"
        note += f"{', ' * bool(note)}rejected {client['rejections']}×" * bool(client["rejections"])
        if suspect:
            start = left + cell * max(bisect(rounds, suspect["since"]) - 1, 0)
            frames.append(box(start, y + 1, right - start, 14, "none", stroke=INK, stroke_width=1.5))
            note = f"{suspect['kind']} since round {suspect['since']}"
        parts.append(text(right + 8, y + 8, note, fill=INK if suspect else MUTED, font_size=11, font_weight=weight))
    parts += [element("path", d="".join(drawn), fill=colour) for colour, drawn in shapes.items()] + frames
    bottom = row_height * len(clients)
    for column in range(0, len(rounds), math.ceil(44 / cell)):
        parts.append(text(left + (column + 0.5) * cell, bottom + 10, str(rounds[column]), "middle", fill=MUTED))
    parts.append(text(left - 12, bottom + 10, "round", "end", fill=MUTED))
    key = [_swatch(_REJECTED, "rejected"), *(_swatch(colour, words) for _, colour, words in scale)]
    return Figure(f"Clients' {kind} by round", right + 170, bottom + 20, parts), [
        *key,
        _swatch(_ABSENT, "took no part"),
        *[_swatch("none", "suspect", stroke=INK, stroke_width=1.5)] * bool(frames),
    ]
