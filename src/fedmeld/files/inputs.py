"""The models of one merge that reads or writes files, and what their files pass on to its output."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from fedmeld.errors import InvalidValueError, ModelError, each
from fedmeld.files import folders
from fedmeld.files.configs import agreed_files, shared_metadata
from fedmeld.files.destination import Destination
from fedmeld.files.disk import File, Spool
from fedmeld.files.formats.safetensors import Put, Spec
from fedmeld.files.models import open_model
from fedmeld.files.wrappers import writer_for
from fedmeld.models.containers import Form, Model

PATHS = str, os.PathLike


class Inputs:
    """The models and then the base, if there is one. Those given by path are opened."""

    def __init__(self, given: Sequence[Model], subjects: Sequence[str | None], output: object) -> None:
        """`subjects` are the models' names, and None for the base."""
        self.given, self.labels, self.count = given, subjects, len(subjects) - (subjects[-1] is None)
        self.paths = [Path(model) if isinstance(model, PATHS) else None for model in self.given]
        try:
            self.folders = [
                path and (folders.adapter_folder(path) or folders.model_folder(path)) for path in self.paths
            ]
        except OSError as error:
            raise ModelError(f"Model {error.filename!r:.200}: it cannot be opened ({error.strerror}).") from error
        seen: dict[str, int] = {}
        for position, path in enumerate(self.paths[: self.count]):
            if path and seen.setdefault(os.path.realpath(folders.adapter_folder(path) or path), position) != position:
                raise InvalidValueError(f"The model {str(path)!r} is given twice.")
        if output is not None and not isinstance(output, PATHS):
            raise InvalidValueError(f"output must be a path, not a {type(output).__name__}.")
        self.destination = None if output is None else Destination(output, any(self.folders))
        if self.destination:
            self.destination.check_spares(filter(None, (*self.paths, *self.folders)))
        self.adapters, spool = self._are_adapters(), Spool()
        self.opened = each(lambda path: open_model(path, spool) if path else None, self.paths, self.labels)
        if self.destination:
            self.destination.check_spares(file.path for file in self.files())

    def models(self) -> list[Model]:
        return [opened.flat if opened else given for opened, given in zip(self.opened, self.given, strict=True)]

    def _are_adapters(self) -> bool:
        kinds = [bool(folder and folders.adapter_folder(folder)) for folder in self.folders]
        if any(kinds) and not all(kinds):
            adapter, other = (self.labels[kinds.index(kind)] or "the base" for kind in (True, False))
            raise ModelError(
                f"{adapter!r} is a LoRA adapter, and {other!r} is not a folder with {folders.ADAPTER_CONFIG}. "
                "Adapters merge only with adapters."
            )
        return all(kinds)

    def files(self) -> list[File]:
        return [file for model in self.opened if model for file in model.files]

    def check_unchanged(self) -> None:
        """Each read checks too, but a file may be swapped for another while it is open."""
        for file in self.files():
            file.check_unchanged()

    def agreed_files(self) -> dict[str, bytes]:
        clients = dict(zip(map(str, self.labels), self.folders[: self.count], strict=False))
        return agreed_files(clients, self.folders[-1] if len(self.folders) > self.count else None)

    @contextmanager
    def writing(self, specs: Mapping[str, Spec], form: Form, strategy: str) -> Iterator[Put]:
        """Write the merged model. It appears only if the block ends well, and no input has changed meanwhile."""
        assert self.destination is not None
        if self.destination.is_folder:
            files = self.agreed_files()
            weights = (
                folders.DIFFUSERS_WEIGHTS if b'"_class_name"' in files.get(folders.CONFIG, b"") else folders.WEIGHTS
            )
            output = self.destination.folder(weights, specs, files, {"strategy": strategy}, shard=True)
        else:
            writer = partial(writer_for, names=list(specs), given=self.models(), opened=self.opened, labels=self.labels)
            output = self.destination.file(specs, form, shared_metadata(self.opened[: self.count]), writer)
        with output as put:
            yield put
            self.check_unchanged()
