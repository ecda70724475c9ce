"""A history made ready to show: each round's measures, and clients × rounds."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean, median
from typing import Any

from fedmeld.checkpoints.history import Record
from fedmeld.round.evidence import Evidence, Suspect

MOST_CLIENTS, MOST_COLUMNS = 60, 100


def measures(record: Record) -> dict[str, float]:
    """A round's evaluation, its validation score, and what the clients reported with their updates."""
    found = record.get("evaluation", {}) | ({"score": record["score"]} if "score" in record else {})
    found |= {f"fit {name}" if name in found else name: value for name, value in record.get("metrics", {}).items()}
    return {name: value for name, value in found.items() if isinstance(value, int | float) and abs(value) < 1e300}


def timeline(history: Sequence[Record]) -> dict[str, Any]:
    """For each client and span of rounds: its influence over an even share, its norm over the median, its rejections.

    Under privacy a history names no client, so there are none.
    """
    step = max(math.ceil(len(history) / MOST_COLUMNS), 1)
    seen: dict[str, dict[str, dict[int, list[float]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for place, record in enumerate(history):
        influence, norms, rejected = (record.get(key, {}) for key in ("influence", "norms", "rejected"))
        usual = median(norms.values()) if norms else 0
        for name in influence | rejected:
            seen[name]["rejected"][place // step].append(name in rejected)
        for name, share in influence.items():
            seen[name]["influence"][place // step].append(share * len(influence))
            if usual and name in norms:
                seen[name]["norm"][place // step].append(min(norms[name] / usual, 1e300))

    columns, suspects = range(math.ceil(len(history) / step)), Evidence(history).suspects
    clients = [_summary(name, seen[name], suspects.get(name)) for name in dict.fromkeys([*seen, *suspects])]
    shown = sorted(clients, key=lambda client: (not client["suspect"], -client["oddness"]))[:MOST_CLIENTS]
    for client in shown:
        series = seen[client["name"]]
        client["series"] = {
            key: [float(f"{fmean(series[key][k]):.3g}") if k in series[key] else None for k in columns]
            for key in ("influence", "norm", "rejected")
        }
    return {
        "rounds": [record["round"] for record in history[::step]],
        "step": step,
        "clients": sorted(shown, key=lambda client: (len(client["name"]) * client["name"].isdecimal(), client["name"])),
        "hidden": len(clients) - len(shown),
    }


def _summary(name: str, series: dict[str, dict[int, list[float]]], suspect: Suspect | None) -> dict[str, Any]:
    influence, norm, rejected = (
        [value for values in series[key].values() for value in values] for key in ("influence", "norm", "rejected")
    )
    usual_influence, usual_norm = fmean(influence) if influence else None, median(norm) if norm else None
    length = abs(math.log10(max(usual_norm, 1e-3))) if usual_norm is not None else 0
    return {
        "name": name,
        "suspect": suspect and asdict(suspect),
        "rejections": int(sum(rejected)),
        "influence": usual_influence,
        "norm": usual_norm,
        "oddness": 4 * fmean(rejected or [0]) + length + max(1 - (usual_influence or 0), 0),
    }
