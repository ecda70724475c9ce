"""The files beside a folder's weights: its config and tokenizer.

A client's are as untrusted as its weights, so only known kinds pass on, and only what a majority says.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

from fedmeld.errors import ModelError, listing, warn
from fedmeld.files.folders import CONFIG, member
from fedmeld.files.formats import safetensors
from fedmeld.files.formats.limits import parse_json
from fedmeld.files.models import SAFETENSORS, TORCH, Opened
from fedmeld.models.budget import MB, size_text

# Loaders act on these settings, so each is put to the vote on its own.
_CONFIGS = (
    CONFIG, "generation_config.json", "tokenizer_config.json",
    "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json",
)  # fmt: skip
_TOKENIZER_FILES = (
    "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "normalizer.json",
    "chat_template.json", "chat_template.jinja", "vocab.txt", "merges.txt",
    "tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model",
)  # fmt: skip
_MOST_BYTES = 64 * MB

# These make a loader fetch and run code, or read other weights.
_CODE = ("auto_map", "auto_mapping", "custom_pipelines", "trust_remote_code", "transformers_weights")
_KERNELS = ("attn_implementation", "experts_implementation")
# These differ between honest sites, and no output depends on them.
_INCIDENTAL = frozenset({
    "_name_or_path", "name_or_path", "transformers_version", "_diffusers_version", "_from_model_config",
    "use_cache", "gradient_checkpointing", "is_local", "local_files_only", "dtype", "torch_dtype",
})  # fmt: skip
_ABSENT = ""
_FRAMEWORKS = ("pt", "tf", "flax", "np", "mlx")

Folders = Mapping[str, Path | None]
"""Each model's folder, if it has one, by the model's name."""


def majority(votes: Sequence[str]) -> str | None:
    vote, count = Counter(votes).most_common(1)[0]
    return vote if 2 * count > len(votes) else None


def shared_metadata(models: Sequence[Opened | None]) -> dict[str, str]:
    """What most of the files' headers say, so that no one site's notes pass on, and the format that loaders ask for."""
    said: Counter[tuple[str, str]] = Counter()
    for model in filter(None, models):
        if model.format is SAFETENSORS:
            said.update((key, value) for key, value in safetensors.metadata(model.files[0]).items() if len(value) < MB)
        elif model.format is TORCH:
            said["format", "pt"] += 1
    return {
        key: value
        for (key, value), count in said.most_common()[::-1]
        if 2 * count > len(models) or (key == "format" and value in _FRAMEWORKS)
    }


def agreed_files(clients: Folders, base: Path | None) -> dict[str, bytes]:
    """The content of each file for the merged folder: the base's own, or else what most clients have."""
    files = {}
    for name in (*_CONFIGS, *_TOKENIZER_FILES):
        agreed = _agreed_config if name in _CONFIGS else _agreed_file
        if content := _plain(_read(base, name, "The base model"), name) or agreed(clients, name):
            files[name] = content
    return files


def _read(folder: Path | None, name: str, subject: str) -> bytes:
    if folder is None or not (folder / name).exists():
        return b""
    try:
        file = member(folder, name)
        if not file.size and name.endswith(".json"):
            raise ModelError(f"{name} is empty")
        if file.size > _MOST_BYTES:
            raise ModelError(f"{name} is over the limit of {size_text(_MOST_BYTES)}")
        return file.bytes(0, file.size)
    except ModelError as error:
        raise ModelError(f"{subject}: {error}.") from error


def _plain(content: bytes, name: str) -> bytes:
    """Text as UTF-8 with no byte order mark, which is all that loaders read, and with Unix line ends."""
    if name.endswith(".model"):
        return content
    encoding = json.detect_encoding(content) if name.endswith(".json") else "utf-8-sig"
    return content.decode(encoding, "replace").replace("\r\n", "\n").encode()


def _agreed_file(clients: Folders, name: str) -> bytes:
    votes: Counter[bytes] = Counter()
    last, digest = None, b""
    for client, folder in clients.items():
        content = _read(folder, name, f"Model {client!r}")
        if content != last:
            last, digest = content, sha256(_plain(content, name)).digest()
        votes[digest] += 1
        if 2 * votes[digest] > len(clients):
            return _plain(content, name)
    warn(f"No majority of the models has the same {name}, so the output has none.")
    return b""


def _without_code(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {k: _without_code(v) for k, v in value.items() if k not in _CODE and not any(w in k for w in _KERNELS)}


def _settings(value: Any, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], str]:
    """Each setting as JSON, by its path. The configs of a model's parts are opened up."""
    if isinstance(value, dict) and (not path or (value and path[-1].endswith("_config"))):
        return {place: text for key, child in value.items() for place, text in _settings(child, (*path, key)).items()}
    return {path: json.dumps(value, sort_keys=True)}


def _agreed_config(clients: Folders, name: str) -> bytes:
    said: dict[str, dict[tuple[str, ...], str]] = {}
    known: dict[bytes, dict[tuple[str, ...], str]] = {b"": {}}
    for client, folder in clients.items():
        if (content := _read(folder, name, f"Model {client!r}")) not in known:
            try:
                known[content] = _settings(_without_code(parse_json(content, name)))
            except (ModelError, RecursionError) as error:
                raise ModelError(f"Model {client!r}: {error if isinstance(error, ModelError) else name}.") from error
        said[client] = known[content]
    if 2 * sum(map(bool, said.values())) < len(said):
        return b""
    config: dict[str, Any] = {}
    outvoted: dict[str, None] = {}
    holders = Counter(path for settings in said.values() for path in settings)
    for path in sorted(path for path, count in holders.items() if 2 * count >= len(said)):
        winner = majority([settings.get(path, _ABSENT) for settings in said.values()])
        if winner is None and path[-1] not in _INCIDENTAL:
            problem = f"No majority of the models agrees on {'.'.join(path)!r:.80} in {name}"
            if name == CONFIG:  # a default in its place could change what the weights compute
                raise ModelError(f"{problem}. Give the folder that they started from as the base.")
            warn(f"{problem}, so the output leaves it out.")
        if winner:
            section = config
            for key in path[:-1]:
                section = section.setdefault(key, {})
            section[path[-1]] = json.loads(winner)
            if path[-1] not in _INCIDENTAL:
                outvoted.update((client, None) for client in said if said[client].get(path, winner) != winner)
    if outvoted:
        warn(f"The {name} of {listing(outvoted)} differs from that of the majority, which the output takes.")
    return json.dumps(config, indent=2).encode() + b"\n" if config else b""
