"""A mod for a ClientApp, with which `private_mean` works under SecAgg+."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from flwr.app import Context, Message
from flwr.client.mod import secaggplus_mod as flowers_mod

from fedmeld.errors import InvalidValueError, MismatchError
from fedmeld.flower import protocol
from fedmeld.flower.blobs import encoded, from_record, to_record, view
from fedmeld.models.tensors import FLOAT64, Array
from fedmeld.privacy.clipping import clip_factors

type App = Callable[[Message, Context], Message]


def secaggplus_mod(message: Message, context: Context, call_next: App) -> Message:
    """Flower's own. In a private run it masks the site's clipped delta, at a weight that is equal for all sites."""
    return flowers_mod(message, context, partial(_clipping, call_next))


def _clipping(app: App, message: Message, context: Context) -> Message:
    config: Mapping[str, Any] = message.content.config_records.get("fitins.config", {})
    if protocol.CLIP not in config:
        return app(message, context)
    order, base = json.loads(config[protocol.CLIP]), _arrays(message, "fitins")
    size = sum(base[place].size for place in order["trained"])
    weight, bound, scale = _fitted(order["clip"], size, context.state.config_records["secaggplus_state"])
    reply = app(message, context)
    deltas = _clipped(_arrays(reply, "fitres"), base, order["trained"], bound)
    reply.content["fitres.parameters"] = to_record([encoded(delta * scale) for delta in deltas])
    reply.content.metric_records["fitres.num_examples"]["num_examples"] = weight
    reply.content.config_records["fitres.metrics"][protocol.CLIPPED] = scale
    return reply


def _arrays(message: Message, kind: str) -> list[Array]:
    blobs = from_record(message.content.array_records[f"{kind}.parameters"])
    return list(map(view, blobs.values()))


def _fitted(clip: float, size: int, settings: Mapping[str, Any]) -> tuple[int, float, float]:
    """The weight to claim, the bound to clip to, and the scale at which ±clip just fills the quantiser's range."""
    levels, weight = settings["target_range"], math.ceil(settings["max_weight"])
    share = round(weight / settings["max_weight"] * levels)  # Flower multiplies by share / levels
    if levels >= 2**31 or settings["sample_num"] * share >= settings["mod_range"]:
        raise InvalidValueError(
            f"The sum of {settings['sample_num']} sites would overflow. Lower SecAggPlusWorkflow's quantization_range."
        )
    # Rounding moves each value by up to a step, and the rounded delta must still be within the clip.
    bound = clip * (1 - 2 * math.sqrt(size) / levels)
    if bound < clip / 2:
        raise InvalidValueError(
            f"Rounding {size:,} values would swamp the clip. Raise SecAggPlusWorkflow's quantization_range."
        )
    return weight, bound, settings["clipping_range"] / clip * levels / share


def _clipped(model: Sequence[Array], base: Sequence[Array], trained: Sequence[int], bound: float) -> list[Array]:
    """Zeros for the tensors that are not trained, and for all if any value is not finite, which must not show."""
    if len(model) != len(base) or any(model[place].shape != base[place].shape for place in trained):
        raise MismatchError("The site's model has other tensors or shapes than the server's.")
    with np.errstate(all="ignore"):
        deltas = {place: model[place].astype(FLOAT64) - base[place].astype(FLOAT64) for place in trained}
        norm = math.sqrt(sum(np.vdot(delta, delta) for delta in deltas.values()))
    [factor] = clip_factors(np.array([norm]), bound)
    kept = deltas if math.isfinite(norm) else {}
    return [kept[place] * factor if place in kept else np.zeros(own.shape) for place, own in enumerate(base)]
