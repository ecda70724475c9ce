"""Everything that a server holds between rounds, and its form as one folder of files."""

import json
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedmeld import __version__
from fedmeld.checkpoints.keep import Keep
from fedmeld.checkpoints.schema import Metadata, Schema
from fedmeld.errors import CheckpointError, DamagedCheckpointError, printable
from fedmeld.files.atomic import sync
from fedmeld.files.models import SAFETENSORS
from fedmeld.models.containers import Form, Model, rebuild
from fedmeld.models.layout import Layout
from fedmeld.models.tensors import Array, Tensor
from fedmeld.privacy.accounting import Ledger
from fedmeld.privacy.blt import BLT
from fedmeld.privacy.spent import Series, Spent
from fedmeld.steps.base import State
from fedmeld.strategy import Strategy

FORMAT = 2
MODEL, STATE, METADATA = "model.safetensors", "state.safetensors", "metadata.json"
LARGEST_JSON_BYTES = 64 * 1024 * 1024


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    population: int | None = None
    min_updates: int = 1
    keep: Keep | None = None


@dataclass(frozen=True)
class Snapshot:
    run: str
    """Tells this run's checkpoints from another's."""
    round: int
    strategy: Strategy
    settings: Settings
    layout: Layout
    form: Form
    tensors: Sequence[Tensor]
    master: Array | None
    states: Sequence[State]
    ledger: Ledger
    """The privacy spent by then. The run's `Account` knows of later releases, and those of forks."""
    series: Series | None = None

    def model(self, tensors: Sequence[Tensor] | None = None) -> Model:
        """A copy of its tensors, or of others like them, in the user's container."""
        return rebuild(self.form, self.layout.copy(self.tensors if tensors is None else tensors))


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def round_name(round: int) -> str:
    return f"round-{round:06d}"


def spent_to_json(spent: Spent) -> dict[str, Any]:
    rows = [{"noise_multiplier": z, "sampling_rate": rate, "rounds": n} for (z, rate), n in spent.ledger.items()]
    if spent.series is None:
        return {"ledger": rows}
    series = spent.series._asdict()
    return {"ledger": rows, "series": series.pop("blt")._asdict() | series}


def spent_from_json(content: Mapping[str, Any]) -> Spent:
    ledger = {(row["noise_multiplier"], row["sampling_rate"]): row["rounds"] for row in content.get("ledger", ())}
    if not (saved := content.get("series")):
        return Spent(ledger)
    blt = BLT(tuple(saved["theta"]), tuple(saved["omega"]))
    return Spent(ledger, Series(blt, saved["noise_multiplier"], saved["releases"], saved["turns"]))


def guarantees(metadata: Mapping[str, Any]) -> bool:
    """`Privacy.guarantees`, for a reader that may lack the strategy's code."""
    return bool(metadata["delta"]) and not re.search(r"insecure_noise_seed=-?\d", metadata["strategy"])


def sealed(content: dict[str, Any]) -> bytes:
    """JSON that carries its own checksum."""
    return json.dumps(content | {"crc32": zlib.crc32(json.dumps(content).encode())}, indent=1).encode()


def unsealed(path: Path, schema: type[Schema] | None = None) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content: dict[str, Any] = json.loads(file.read(LARGEST_JSON_BYTES))
        whole = content.pop("crc32") == zlib.crc32(json.dumps(content).encode())
    except FileNotFoundError:
        raise DamagedCheckpointError(f"{path} is missing") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        whole = False
    if not whole:
        raise DamagedCheckpointError(f"{path} is damaged")
    if (format := content.get("format")) not in range(1, FORMAT + 1):
        raise CheckpointError(f"{path} has format {format!r:.20}, and this fedmeld reads up to {FORMAT}. Upgrade it.")
    if flaw := schema and schema.flaw(content):
        raise DamagedCheckpointError(f"{path} is invalid ({printable(flaw)})")
    return content


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def write(snapshot: Snapshot, folder: Path) -> None:
    """Write the files into an empty folder, and sync them."""
    layout, privacy = snapshot.layout, snapshot.strategy.privacy
    state = {f"{place}.{name}": array for place, arrays in enumerate(snapshot.states) for name, array in arrays.items()}
    files: dict[str, Mapping[str, Tensor]] = {MODEL: dict(zip(layout.names, snapshot.tensors, strict=True))}
    if snapshot.master is not None:
        state["master"] = snapshot.master
    if state:
        files[STATE] = state
    (folder / METADATA).touch()
    for name, tensors in files.items():
        SAFETENSORS.write(folder / name, tensors, {"format": "pt"})  # transformers refuses a file without it
        (folder / name).chmod((folder / METADATA).stat().st_mode)
    metadata = {
        "format": FORMAT,
        "fedmeld": __version__,
        "run": snapshot.run,
        "round": snapshot.round,
        "time": privacy.coarsened(now()),
        "parameters": sum(part.size for part in layout.parts),
        "strategy": snapshot.strategy.text(defaults=True),
        "settings": asdict(snapshot.settings),
        **spent_to_json(Spent(snapshot.ledger, None if privacy.guarantees else snapshot.series)),
        "delta": privacy.delta,
        "tensors": list(layout.names),
        "roles": {
            role: list(members) if isinstance(members, tuple) else sorted(members)
            for role, members in layout.roles._asdict().items()
        },
        "container": snapshot.form,
        "checksums": {name: _checksum(folder / name) for name in files},
    }
    try:
        (folder / METADATA).write_bytes(sealed(metadata))
    except TypeError as error:
        raise CheckpointError(
            f"A checkpointed model's keys, and whatever it holds beside tensors, must fit JSON ({error})."
        ) from None
    for path in (*(folder / name for name in (*files, METADATA)), folder):
        sync(path)


def verified_metadata(folder: Path) -> dict[str, Any]:
    """The metadata, once every file is found whole."""
    metadata = unsealed(folder / METADATA, Metadata)
    if folder.name != round_name(metadata["round"]):
        raise DamagedCheckpointError(f"{folder} holds round {metadata['round']}")
    for name in (MODEL, STATE):
        found = _checksum(folder / name) if (folder / name).is_file() else None
        if found != metadata["checksums"].get(name) or (name == MODEL and found is None):
            raise DamagedCheckpointError(f"{folder / name} is damaged or missing")
    return metadata


def same_content(first: Path, second: Path) -> bool:
    return verified_metadata(first) | {"time": ""} == unsealed(second / METADATA) | {"time": ""}
