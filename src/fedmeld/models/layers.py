"""Finding a model's last layers and its normalisation layers, which clients may keep to themselves."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from fedmeld.errors import InvalidValueError, listing
from fedmeld.models.containers import Flat, is_keras
from fedmeld.models.masks import constants_of
from fedmeld.models.modules import Kinds, keras_paths, kinds_of
from fedmeld.models.naming import split_name
from fedmeld.models.statistics import statistics_of
from fedmeld.models.tensors import FLOAT64, Tensor, is_floating, read_whole
from fedmeld.models.unnamed import batch_norms

# What a parametrisation, an adapter, an observer or a framework puts between a layer and its tensors.
_INSIDE = re.compile(
    r"[./](parametrizations|base_layer|lora_\w+|ia3_l|modules_to_save|original_module|weight_fake_quant"
    r"|activation_post_process|layer_instance|batch_stats|vars|~/(mean|var)_ema)[./]"
)
# Flax and Keras keep a layer's statistics in a tree beside its weights.
_COLLECTION = re.compile(r"^(params|batch_stats|(non_)?trainable_variables)[./]")
_WEIGHT = re.compile(r"weight|kernel|embedding|original|lora_|^[wb]\d*$|^bias$|^(vars[./])?\d+$", re.IGNORECASE)
_SCALES, _SHIFTS = {"weight", "scale", "gamma", "g"}, {"bias", "offset", "beta", "shift", "b"}
_MEAN = re.compile(r"(^|[./_])mean(_ema[./]\w+|:0)?$")
_NORM_TYPE = re.compile(r"(?<!Spectral)(?<!Weight)Norm(?![a-z])")
_NORM_NAME = re.compile(r"(?<!spectral_)(?<!weight_)norm|rms|(^|_)(ln|bn|gn)(\d|_|$)", re.IGNORECASE)
_OTHER_NAME = re.compile(r"loss|crit|objective|re_?lu|act|slope|scal|temp|^ls\d|pos", re.IGNORECASE)

type _Kind = Literal["weights", "norm", "other", "unknown"]


@dataclass
class _Layer:
    path: str
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """By their names in the model."""
    parameters: dict[str, Tensor] = field(default_factory=dict)
    """Those that are no statistics, counters or constants, by the ends of their names."""
    has_mean: bool = False
    trains: bool = False
    kind: _Kind = "other"


def last_layers(model: Flat, count: int) -> frozenset[str]:
    """Of those that train a matrix or normalise, in the order in which the model defines them."""
    found = [layer for layer in _layers(model) if layer.trains]
    if not any(len(tensor.shape) > 1 for tensor in model.tensors) and model.module is None:
        return _names(found[-count:])  # a model of vectors has nothing else to call a layer
    layers = [layer for layer in found if layer.kind != "other"]
    last = _last_by_number(layers, count) if len(layers) > count and _is_sorted(model, layers) else layers[-count:]
    _check_known(last, "a layer")
    return _names(last)


def norm_layers(model: Flat) -> frozenset[str]:
    """In an unnamed list, only BatchNorm can be told."""
    layers = [layer for layer in _layers(model) if layer.trains or layer.has_mean]
    vectors = [layer for layer in layers if all(len(tensor.shape) <= 1 for tensor in layer.parameters.values())]
    _check_known(vectors, "a normalisation layer")
    norms, doubtful = batch_norms(model) if model.module is None else ((), ())
    if doubtful:
        raise InvalidValueError(f"tensor {model.names[doubtful[0]]!r} may or may not be BatchNorm's variance")
    unnamed = (model.names[index] for norm in norms for part in norm for index in part)
    return _names([layer for layer in layers if layer.kind == "norm"]).union(unnamed)


def _names(layers: Sequence[_Layer]) -> frozenset[str]:
    return frozenset(name for layer in layers for name in layer.tensors)


def _check_known(layers: Sequence[_Layer], what: str) -> None:
    if unknown := [layer.path for layer in layers if layer.kind == "unknown"]:
        raise InvalidValueError(f"names and values do not show whether {listing(unknown)} is {what}")


def _layers(model: Flat) -> list[_Layer]:
    kinds, tensors = kinds_of(model), dict(zip(model.names, model.tensors, strict=True))
    untrained = (statistics_of(model).names | constants_of(model, True) | kinds.buffers) - kinds.learned
    is_pair = isinstance(model.container, tuple) and any("_ema." in name for name in model.names)  # Haiku's
    layers: dict[str, _Layer] = {}
    for name, path in (keras_paths(model) or dict(zip(tensors, tensors, strict=True))).items():
        path = path.partition(".")[2] if is_pair else _COLLECTION.sub("", path)
        inside, (owner, leaf) = _INSIDE.search(path), split_name(path)
        owner, leaf = (path[: inside.start()], path[inside.start() + 1 :]) if inside else (owner, leaf)
        layer = layers.setdefault(owner, _Layer(owner))
        layer.tensors[name] = tensors[name]
        if name in untrained:
            layer.has_mean |= bool(_MEAN.search(path))
        elif is_floating(tensors[name].dtype):
            if not layer.parameters:  # statistics may all come first, and say nothing of the order
                layers[owner] = layers.pop(owner)
            layer.parameters[leaf] = tensors[name]
            layer.trains |= name not in kinds.fixed
    modules = dict(model.module.named_modules(remove_duplicate=False)) if _has_types(model) else {}
    for layer in layers.values():
        layer.kind = _kind(layer, modules.get(layer.path), kinds)
    return list(layers.values())


def _has_types(model: Flat) -> bool:
    return model.module is not None and not is_keras(model.module)


def _kind(layer: _Layer, module: object, kinds: Kinds) -> _Kind:
    parameters, name = layer.parameters, split_name(layer.path)[1]
    matrices = [leaf for leaf, tensor in parameters.items() if len(tensor.shape) > 1 and leaf != "alpha"]
    if not layer.path:  # the model's own parameters: a class token or a temperature, or perhaps a head
        return "unknown" if matrices and not kinds.learned else "other"
    flat = all(math.prod(tensor.shape) == max(tensor.shape, default=1) for tensor in parameters.values())
    scale = next((tensor for leaf, tensor in parameters.items() if leaf in _SCALES), None)
    shift = next((tensor for leaf, tensor in parameters.items() if leaf in _SHIFTS), None)
    is_affine = scale is not None and shift is not None and scale.shape == shift.shape != () and len(parameters) == 2
    types = [kind.__name__ for kind in type(module).__mro__]
    if "LayerNorm" in types or "RMSNorm" in types or (flat and any(map(_NORM_TYPE.search, types))):
        return "norm"
    rescales = flat and all(leaf in _SCALES | _SHIFTS or leaf.startswith("vars") for leaf in parameters)
    if module is None and (is_affine or (rescales and _NORM_NAME.search(name))):
        return "norm"
    if matrices and (kinds.learned or any(map(_WEIGHT.search, parameters))):
        return "weights"
    if rescales and layer.has_mean and (module is None or parameters):
        return "norm"
    if module is not None:
        return "other"
    if "w" in parameters or "kernel" in parameters:
        return "weights"
    if _OTHER_NAME.search(name) or {"pe", "pos_weight"} & parameters.keys():
        return "other"
    return (
        "unknown" if matrices else _lone_vector(scale) if len(parameters) == 1 and "weight" in parameters else "other"
    )


def _lone_vector(weight: Tensor | None) -> _Kind:
    """RMSNorm, PReLU and a loss all have one vector called `weight`. The first starts at 1, and the second at 0.25."""
    if weight is None or math.prod(weight.shape) < 2:
        return "other"
    values = read_whole(weight).astype(FLOAT64)
    return "norm" if abs(values - 1).max() < 0.2 else "other" if abs(values - 0.25).max() < 0.2 else "unknown"


def _is_sorted(model: Flat, layers: Sequence[_Layer]) -> bool:
    """Whether the order may be the alphabet's, as JAX and safetensors leave it. Torch puts a weight before its bias."""
    if model.module is not None:
        return False
    is_tree = not isinstance(model.container, Mapping) or any(isinstance(v, Mapping) for v in model.container.values())
    own = [list(layer.parameters) for layer in layers if len(layer.parameters) > 1]
    if own:
        return all(leaves == sorted(leaves) for leaves in own) and (is_tree or _ascend(layers))
    return is_tree and _ascend(layers)


def _ascend(layers: Sequence[_Layer]) -> bool:
    paths = [layer.path for layer in layers]
    return paths in (sorted(paths), sorted(paths, key=lambda path: path.split(".")), sorted(paths, key=_numbered))


def _numbered(path: str) -> tuple[str, list[int]]:
    """A path without its numbers, and those. Haiku and Keras leave out the first layer's."""
    return re.sub(r"_?\d+", "", path), list(map(int, re.findall(r"\d{1,9}", path)))


def _last_by_number(layers: Sequence[_Layer], count: int) -> list[_Layer]:
    """Layers such as Dense_0 to Dense_9 show their order. A norm among them must be too wide or narrow to be last."""
    stems = {_numbered(layer.path)[0] for layer in layers if layer.kind != "norm"}
    series = sorted((layer for layer in layers if _numbered(layer.path)[0] in stems), key=lambda k: _numbered(k.path))
    last, norms = series[-count:], [layer for layer in layers if _numbered(layer.path)[0] not in stems]
    if len(stems) != 1 or _feeds_another(series) or not _widths(norms).isdisjoint(_widths(last)):
        raise InvalidValueError("the model's names are in alphabetical order, which does not show the last layers")
    return last


def _feeds_another(series: Sequence[_Layer]) -> bool:
    """Whether the last-numbered kernel takes no other's output and gives one's input, as in `Dense(2)(Dense(8)(x))`."""
    kernels = [t.shape[-2:] for layer in series for leaf, t in layer.parameters.items() if leaf in ("kernel", "w")]
    if len(kernels) < 2 or min(map(len, kernels)) < 2:
        return False
    *others, (inputs, outputs) = kernels
    return all(inputs != shape[1] for shape in others) and any(outputs == shape[0] for shape in others)


def _widths(layers: Sequence[_Layer]) -> set[int]:
    """The sizes that their outputs may have. A bias settles it."""
    widths = set[int]()
    for layer in layers:
        shapes = [tensor.shape for tensor in layer.parameters.values()]
        widths.update(size for shape in [shape for shape in shapes if len(shape) == 1] or shapes for size in shape)
    return widths
