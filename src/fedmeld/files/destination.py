"""Where a merged model goes: a file or a folder, written atomically, and never over an input or a stranger's files."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from fedmeld.errors import ModelError
from fedmeld.files.atomic import partial_beside, replacing, sync
from fedmeld.files.disk import File, Spool
from fedmeld.files.folders import INDEX, MODEL_FILES, read_json
from fedmeld.files.formats import safetensors
from fedmeld.files.formats.safetensors import Put, Spec, Writer
from fedmeld.files.formats.torch import savable
from fedmeld.files.models import FORMATS, SAFETENSORS, Write, format_of
from fedmeld.models.containers import Form, rebuild

MANIFEST = "fedmeld.json"
SHARD_BYTES = 5 * 10**9


class Destination:
    def __init__(self, name: str | os.PathLike[str], from_folders: bool) -> None:
        """A name with a model file's ending is a file. Any other is a folder, if it looks like one or inputs are."""
        self.path = Path(name)
        with self._blamed():
            folder_like = from_folders or not self.path.suffix or self.path.is_dir() or os.fspath(name).endswith(os.sep)
            self.is_folder = folder_like and self.path.suffix.lower() not in (*FORMATS, ".gguf")
            self._target = Path(os.path.realpath(self.path))  # a link stays, and what it leads to is replaced
            if not self._target.parent.is_dir():
                raise ModelError("its folder does not exist")
            if not self.is_folder:
                format_of(self.path)
            if self._target.exists() and not (self._target.is_dir() if self.is_folder else self._target.is_file()):
                raise ModelError(f"it exists, and is not a {'folder' if self.is_folder else 'regular file'}")

    @contextmanager
    def _blamed(self, own: type[Exception] = ModelError) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ModelError(f"Output {str(self.path)!r}: it cannot be written ({cause}).") from error
        except own as error:
            raise ModelError(f"Output {str(self.path)!r}: {error}.") from error

    def check_spares(self, inputs: Iterable[Path]) -> None:
        """Refuse to replace any of these files and folders, or a folder that holds anything but an earlier output."""
        with self._blamed():
            for path in inputs:
                if path.exists() and self._replaces(path):
                    raise ModelError(
                        f"it would overwrite the input {str(path)!r}; leave that out, or name another output"
                    )
            if self.is_folder and self._target.exists() and not _is_replaceable(self._target):
                raise ModelError("the folder holds files that no earlier merge left there; name a new or empty one")
            if self.is_folder and Path.cwd().is_relative_to(self._target):
                raise ModelError("it is the current folder, which cannot be replaced; name a new one")

    def _replaces(self, path: Path) -> bool:
        """Loaders would also take a new model.safetensors in place of a folder's shards."""
        if self._target.name in MODEL_FILES and self._target.parent.samefile(path):
            return True
        return self._target.exists() and (self._target.samefile(path) or path.resolve().is_relative_to(self._target))

    @contextmanager
    def file(
        self, specs: Mapping[str, Spec], form: Form, metadata: dict[str, str], writer_for: Callable[[Path], Write]
    ) -> Iterator[Put]:
        """Write one file. Other formats than safetensors need their tensors in order, and are converted from it."""
        with self._blamed():
            kind, write = format_of(self.path), writer_for(self.path)
        with self._blamed(OSError), replacing(self._target) as temporary:
            if kind is SAFETENSORS:
                with self._writer(temporary, specs, metadata) as writer:
                    yield writer.put
                return
            draft = partial_beside(self._target)
            try:
                draft.touch(0o600)
                places = {name: str(place) for place, name in enumerate(specs)}
                with Writer(draft, {places[name]: spec for name, spec in specs.items()}, {}) as writer:
                    yield lambda name, start, values: writer.put(places[name], start, values)
                tensors = safetensors.open_tensors(File(draft), Spool())
                write(temporary, rebuild(savable(form), tensors.values()), metadata)
            finally:
                draft.unlink(missing_ok=True)

    def _writer(self, path: Path, specs: Mapping[str, Spec], metadata: dict[str, str]) -> Writer:
        with self._blamed():
            return Writer(path, specs, metadata)

    @contextmanager
    def folder(
        self, weights: str, specs: Mapping[str, Spec], files: Mapping[str, bytes], notes: Mapping[str, Any], shard: bool
    ) -> Iterator[Put]:
        """Write a folder of these files, a manifest with the notes, and safetensors under the name `weights`."""
        draft, shards = partial_beside(self._target), _shards(weights, specs) if shard else {weights: dict(specs)}
        with self._blamed(OSError), ExitStack() as cleanup:
            draft.mkdir(0o700 if self._target.exists() else 0o777)  # the old folder may be private
            cleanup.callback(shutil.rmtree, draft, ignore_errors=True)
            with ExitStack() as stack:
                writers = {}
                for name, held in shards.items():
                    writer = stack.enter_context(self._writer(draft / name, held, {"format": "pt"}))
                    writers.update(dict.fromkeys(held, writer))
                yield lambda name, start, values: writers[name].put(name, start, values)
            if len(shards) > 1:
                places = {tensor: name for name, held in shards.items() for tensor in held}
                size = sum(spec.nbytes for spec in specs.values())
                _write_json(draft / (weights + INDEX), {"metadata": {"total_size": size}, "weight_map": places})
            for name, content in files.items():
                (draft / name).write_bytes(content)
            _write_json(draft / MANIFEST, {**notes, "files": _stamps(draft)})
            for path in (*draft.iterdir(), draft):
                sync(path)
            self.check_spares(())  # the merge may have taken hours
            _swap(draft, self._target)


def _shards(weights: str, specs: Mapping[str, Spec]) -> dict[str, dict[str, Spec]]:
    shards: list[dict[str, Spec]] = []
    size = 0
    for name, spec in specs.items():
        if not shards or size + spec.nbytes > SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name], size = spec, size + spec.nbytes
    if len(shards) == 1:
        return {weights: shards[0]}
    stem = weights.removesuffix(".safetensors")
    return {f"{stem}-{k:05}-of-{len(shards):05}.safetensors": held for k, held in enumerate(shards, 1)}


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _stamps(folder: Path) -> dict[str, list[int]]:
    statuses = {path.name: path.lstat() for path in sorted(folder.iterdir()) if path.name != MANIFEST}
    return {name: [status.st_size, status.st_mtime_ns] for name, status in statuses.items()}


def _is_replaceable(folder: Path) -> bool:
    """Whether it is empty, or an earlier output that nobody has touched."""
    try:
        return not any(folder.iterdir()) or read_json(folder, MANIFEST).get("files") == _stamps(folder)
    except ModelError:
        return False


def _swap(draft: Path, target: Path) -> None:
    """No portable call replaces a folder, so a crash between the two renames leaves both whole, under hidden names."""
    old = partial_beside(target) if target.exists() else None
    if old:
        shutil.copymode(target, draft)
        target.rename(old)
    try:
        draft.rename(target)
    except BaseException:
        if old:
            old.rename(target)
        raise
    sync(target.parent)
    if old:
        shutil.rmtree(old)
