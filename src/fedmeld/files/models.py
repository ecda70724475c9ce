"""Reading and writing models as files and folders, whatever their format."""

import errno
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fedmeld.errors import FedmeldError, ModelError, listing
from fedmeld.files import folders
from fedmeld.files.adapters import with_facts
from fedmeld.files.atomic import replacing
from fedmeld.files.disk import File, Spool
from fedmeld.files.formats import keras, numpy, safetensors, torch
from fedmeld.models import quantised
from fedmeld.models.containers import Flat, Model, flatten, form_of, rebuild
from fedmeld.models.tensors import Array, Tensor, memory_of, read_whole

type Write = Callable[[Path, Model, dict[str, str]], None]


class Format(NamedTuple):
    name: str
    open: Callable[[File, Spool], Model]
    write: Write

    def read(self, path: Path) -> Model:
        """The model in a file of this format, in memory."""
        return _in_memory(_open_file(File(path), self, Spool()), self)


SAFETENSORS = Format("safetensors", safetensors.open_tensors, safetensors.write)
TORCH = Format("torch", torch.open_tensors, torch.write)
NPY = Format(".npy", numpy.open_npy, numpy.write_npy)
WEIGHTS_H5 = Format("Keras's", keras.open_weights, keras.write_weights)
KERAS = Format(".keras", keras.open_keras, keras.write_keras)
FORMATS = {
    ".safetensors": SAFETENSORS,
    ".npz": Format(".npz", numpy.open_npz, numpy.write_npz),
    ".npy": NPY,
    ".pt": TORCH,
    ".pth": TORCH,
    ".bin": TORCH,
    ".ckpt": TORCH,
    ".tar": TORCH,  # as in checkpoint.pth.tar
    ".h5": WEIGHTS_H5,
    ".keras": KERAS,
}


class Opened(NamedTuple):
    """A model whose tensors are still on disk."""

    flat: Flat
    format: Format
    files: list[File]

    @property
    def device(self) -> str | None:
        """Where its tensors belong if they are torch's."""
        return "cpu" if self.format is TORCH else None


def format_of(path: Path) -> Format:
    if path.suffix.lower() == ".gguf":
        raise ModelError("GGUF files are mostly quantised, and cannot be averaged; merge the safetensors originals")
    if path.suffix.lower() not in FORMATS:
        raise ModelError(f"a model file's name must end in one of {', '.join(FORMATS)}")
    return FORMATS[path.suffix.lower()]


def open_model(name: str | os.PathLike[str], spool: Spool) -> Opened:
    """Check a file or folder, and leave its tensors there. Those that cannot be read in place go to the spool."""
    path = Path(name)
    try:
        if folder := folders.model_folder(path):
            model, kind, files = _open_folder(
                folder, folders.weights_name(path) if folder is path else path.name, spool
            )
        else:
            files, kind = [File(path)], format_of(path)
            model = _open_file(files[0], kind, spool)
    except OSError as error:
        raise ModelError(f"it cannot be opened ({error.strerror})") from error
    flat = with_facts(flatten(model)._replace(source=name), path)
    return Opened(flat, kind, files)


def _open_file(file: File, kind: Format, spool: Spool) -> Model:
    if not file.size:
        raise ModelError("the file is empty")
    if file.bytes(0, 32).startswith(b"version https://git-lfs"):
        raise ModelError("the file is only a Git LFS pointer; run `git lfs pull`")
    with blaming_damage(kind):
        return kind.open(file, spool)


@contextmanager
def blaming_damage(kind: Format) -> Iterator[None]:
    try:
        yield
    except FedmeldError:
        raise
    except Exception as error:  # each library has its own zoo of errors for a damaged file
        if isinstance(error, OSError) and error.errno and error.errno != errno.EINVAL:
            raise ModelError(f"it cannot be read ({error.strerror})") from error
        cause = str(error).partition("\n")[0].partition(". ")[0][:120]
        raise ModelError(f"the file is truncated, damaged or not in {kind.name} format ({cause})") from error


def _open_folder(folder: Path, weights: str, spool: Spool) -> tuple[Model, Format, list[File]]:
    if (folder / folders.CONFIG).exists() and not folders.adapter_folder(folder):  # QLoRA's adapters do merge
        quantised.check_config(folders.read_json(folder, folders.CONFIG))
    shards = folders.read_index(folder, weights) if weights.endswith(folders.INDEX) else {weights: []}
    kind = format_of(Path(weights.removesuffix(folders.INDEX)))
    model: dict[str, Model] = {}
    files = []
    for name, listed in shards.items():
        files.append(folders.member(folder, name))
        try:
            tensors = _open_file(files[-1], kind, spool)
            if not isinstance(tensors, Mapping):
                raise ModelError("its tensors have no names")
            if listed and (odd := set(map(str, tensors)).symmetric_difference(listed)):
                raise ModelError(f"it and {weights} disagree about tensor {listing(sorted(odd)):.200}")
        except ModelError as error:
            raise ModelError(f"{name!r:.80}: {error}") from error.__cause__
        model.update(tensors)
    return model, kind, files


def _in_memory(model: Model, kind: Format) -> Model:
    """A tensor that has two names is read once, and stays tied."""
    arrays: dict[object, Array] = {}

    def loaded(tensor: Tensor) -> Array:
        if (place := (memory_of(tensor), tensor.shape, tensor.dtype)) in arrays:
            return arrays[place].view()
        return arrays.setdefault(place, read_whole(tensor))

    return rebuild(form_of(model), map(loaded, flatten(model).tensors), "cpu" if kind is TORCH else None)


def read_model(name: str | os.PathLike[str]) -> Model:
    """The model in a file or folder, in memory."""
    opened = open_model(name, Spool())
    return _in_memory(opened.flat.container, opened.format)


def read_flat(model: Model, spool: Spool) -> Flat:
    """A model given in any way, a path included."""
    return open_model(model, spool).flat if isinstance(model, str | os.PathLike) else flatten(model)


def load_flat(model: Model) -> Flat:
    """As `read_flat`, but a file's container is that of its framework, and its tensors are in memory."""
    if not isinstance(model, str | os.PathLike):
        return flatten(model)
    return with_facts(flatten(read_model(model))._replace(source=model), Path(model))


def write_model(path: Path, model: Model, metadata: dict[str, str] | None = None) -> None:
    """Write atomically, in the format that the name gives. Only safetensors keeps `metadata`."""
    try:
        with replacing(path) as temporary:
            format_of(path).write(temporary, model, metadata or {})
    except (OSError, UnicodeError) as error:
        raise ModelError(f"it cannot be written ({getattr(error, 'strerror', None) or error})") from error
