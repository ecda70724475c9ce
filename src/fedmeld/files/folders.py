"""Finding the files of a Hugging Face model or adapter folder, without ever leaving it."""

from pathlib import Path
from typing import Any

from fedmeld.errors import ModelError
from fedmeld.files.disk import File
from fedmeld.files.formats.limits import check_count, check_header, parse_json

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
WEIGHTS, ADAPTER_WEIGHTS = "model.safetensors", "adapter_model.safetensors"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
INDEX = ".index.json"

# In the order in which transformers, diffusers and PEFT look for them.
MODEL_FILES = tuple(
    name + ending for name in (WEIGHTS, DIFFUSERS_WEIGHTS, "pytorch_model.bin") for ending in ("", INDEX)
)
_ADAPTER_FILES = ADAPTER_WEIGHTS, "adapter_model.bin"
MOST_SHARDS = 10_000


def adapter_folder(path: Path) -> Path | None:
    """The folder of the PEFT adapter, if the path is one or names its weights."""
    folder = path.parent if path.name in _ADAPTER_FILES else path
    return folder if (folder / ADAPTER_CONFIG).is_file() else None


def model_folder(path: Path) -> Path | None:
    """The folder, if the path is one or names its shard index."""
    return path if path.is_dir() else path.parent if path.name.endswith(INDEX) else None


def weights_name(folder: Path) -> str:
    """The file that holds the folder's tensors, or lists their shards."""
    known = _ADAPTER_FILES if adapter_folder(folder) else MODEL_FILES
    for name in known:
        if (folder / name).exists():
            return name
    others = [path.name for path in folder.glob(f"[!.]*.safetensors{INDEX}")]
    others = others or [path.name for path in folder.glob("[!.]*.safetensors") if "-of-" not in path.name]
    if len(others) != 1 or known is _ADAPTER_FILES:
        raise ModelError(f"the folder has no {known[0]} or {known[1]}")
    return others[0]


def member(folder: Path, name: str) -> File:
    """A file in the folder. It may link only within the folder, or into the Hugging Face cache that holds both."""
    try:
        target, home = (folder / name).resolve(strict=True), folder.resolve()
        caches = [above.parent.parent for above in home.parents if above.match("models--*/snapshots")]
        cached = any(target.is_relative_to(cache) and "blobs" in target.relative_to(cache).parts for cache in caches)
        if not target.is_relative_to(home) and not cached:
            raise ModelError("it is a link that leads outside the folder")
        return File(target)
    except ModelError as error:
        raise ModelError(f"{name!r:.80}: {error}") from None
    except (OSError, RuntimeError, ValueError) as error:  # also a loop of links, and a name that no file can have
        raise ModelError(f"{name!r:.80} cannot be opened ({getattr(error, 'strerror', 'bad name or link')})") from error


def read_json(folder: Path, name: str) -> dict[str, Any]:
    file = member(folder, name)
    check_header(file.size, name)
    return parse_json(file.bytes(0, file.size), name)


def read_index(folder: Path, name: str) -> dict[str, list[str]]:
    """The names of each shard's tensors."""
    places = read_json(folder, name).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ModelError(f"{name} has no weight_map")
    check_count(len(places))
    shards: dict[str, list[str]] = {}
    for tensor, shard in places.items():
        if not isinstance(shard, str) or Path(shard).name != shard or shard == "..":
            raise ModelError(f"{name} points outside its folder, or to no file in it: {shard!r:.80}")
        shards.setdefault(shard, []).append(tensor)
    if len(shards) > MOST_SHARDS:
        raise ModelError(f"{name} lists more than the limit of {MOST_SHARDS:,} shards")
    return dict(sorted(shards.items()))
