"""Any torch module in a simulation."""

import copy
import inspect
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fedmeld.client.learner import Batch
from fedmeld.client.torch_clipper import TorchClipper
from fedmeld.client.torch_learner import TorchLearner
from fedmeld.errors import InvalidValueError
from fedmeld.kernels.threads import thread_count
from fedmeld.models.tensors import Array
from fedmeld.simulation.federation import Federation
from fedmeld.simulation.models.base import LayoutOf, SimulatedModel
from fedmeld.simulation.models.block_learner import BlockLearner
from fedmeld.simulation.setup import Setup

_BLOCK_VALUES = {"cpu": 5 << 18, "other": 1 << 26}


def small_cnn(shape: tuple[int, ...], outputs: int) -> Any:
    if len(shape) != 3 or min(shape[1:]) < 16:
        raise InvalidValueError(f"cnn needs images of at least 16 × 16 with channels first, not rows of shape {shape}.")
    pooled = math.prod(((side - 4) // 2 - 4) // 2 for side in shape[1:])
    return nn.Sequential(
        nn.Conv2d(shape[0], 6, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU(),
        nn.Flatten(), nn.Linear(16 * pooled, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, outputs),
    )  # fmt: skip


def built(factory: Callable[..., Any], data: Federation, seed: int) -> Any:
    """A factory that needs arguments gets the numbers of inputs and outputs."""
    if isinstance(factory, nn.Module):
        return copy.deepcopy(factory).cpu()
    parameters = inspect.signature(factory).parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if len(needed) not in (0, 2):
        raise InvalidValueError("A model's factory takes no arguments, or the numbers of inputs and outputs.")
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        return factory(*(data.features[0].size, len(data.classes) or 1)[: len(needed)])


class _ForwardModeWatch(TorchFunctionMode):  # type: ignore[misc]
    seen = False

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= function is torch._make_dual
        return function(*args, **kwargs or {})


class Module(SimulatedModel):
    def __init__(self, module: Any, data: Federation, layout_of: LayoutOf, setup: Setup) -> None:
        super().__init__(module.cpu() if module.training else module.cpu().train(), layout_of, data.features)
        try:
            self.device = torch.empty(0, device=setup.device).device
        except (RuntimeError, AssertionError) as error:
            raise InvalidValueError(f"torch cannot use the device {setup.device!r}: {error}") from None
        self.loss, self.classes, self._local = setup.loss, len(data.classes), threading.local()
        self._batched, self._draws, self._gives_chances, self._threads = False, True, False, 0
        self._kind = BlockLearner if self.device.type == "cpu" and self.packing.dtype == np.float32 else TorchLearner
        if setup.train and setup.evaluate:
            self.features = data.features.reshape(len(data.features), *(data.image or data.features.shape[1:]))
            return
        w = self.vector(module)
        self.features = self._fitting(w, data)
        self._gives_chances = bool(self.classes) and self.learner().gives_probabilities(self.features[:2])
        self._local = threading.local()
        if not setup.train:
            self._try_training(w, data.labels, setup)

    def _fitting(self, w: Array, data: Federation) -> Array:
        """The features in the first shape and dtype that the module takes."""
        rows, errors = data.features, []
        shapes = [data.image, (-1,), data.image[1:]] if data.image else [rows.shape[1:]]
        for dtype in dict.fromkeys(
            [np.dtype(np.float32), np.dtype(np.int64) if rows.dtype.kind in "iu" else rows.dtype]
        ):
            for shape in shapes:
                try:
                    width = self.learner().outputs(w, rows[:2].reshape(2, *shape).astype(dtype)).size / 2
                except (RuntimeError, ValueError, IndexError) as error:
                    errors.append(str(error).partition("\n")[0])
                    continue
                if width == 1 if not self.classes else width >= self.classes or (width, self.classes) == (1, 2):
                    return rows.reshape(len(rows), *shape).astype(dtype, copy=False)
                errors.append(f"it gives {width:g} outputs a row, and the labels need {self.classes or 1}")
        raise InvalidValueError(
            f"The module does not fit rows of shape {shapes[0]}: {'; '.join(dict.fromkeys(errors))}."
        )

    def _try_training(self, w: Array, labels: Array, setup: Setup) -> None:
        rows = np.arange(4).reshape(2, 2) % len(labels)

        def attempt(batched: bool, draws: bool) -> None:
            learner = self.learner()
            learner.batched, learner.draws, block = batched, draws, learner.place(np.stack([w, w]))
            learner.gradient(block, Batch(self.features[rows], labels[rows], np.full(2, 2), 0), block * 0)

        with torch.random.fork_rng([]), _ForwardModeWatch() as forward_mode:
            before = torch.get_rng_state()
            attempt(batched=False, draws=False)
            self._draws = self.device.type != "cpu" or not torch.equal(before, torch.get_rng_state())
        convolves = any(isinstance(part, nn.modules.conv._ConvNd) for part in self.initial.modules())
        # Batched convolutions become grouped ones, which on a processor pay only for small batches.
        if isinstance(setup.optimizer, str) and not (convolves and self.device.type == "cpu" and setup.batch_size > 32):
            for kind in dict.fromkeys([self._kind, TorchLearner]):
                self._kind = kind
                with suppress(RuntimeError, NotImplementedError, ValueError):  # vmap cannot run every module
                    attempt(batched=True, draws=self._draws)
                    self._batched = True
                    break
                self._local = threading.local()
        # torch has one generator and one level of forward-mode derivatives for all threads.
        self.threaded, self._local = not (self._draws or forward_mode.seen), threading.local()
        if self._batched:
            self.block_size = max(_BLOCK_VALUES.get(self.device.type, _BLOCK_VALUES["other"]) // len(w), 1)
            if not convolves:  # most of a step is then torch's own Python, which threads cannot share
                self.block_size, self.least_block = 2 * self.block_size, min(2 * self.block_size, 50)

    def learner(self) -> TorchLearner:
        if not hasattr(self._local, "learner"):  # a module holds the tensors that it is run with
            learner = self._kind(copy.deepcopy(self.initial).to(self.device), self.packing, self.loss)
            learner.batched, learner.draws = self._batched, self._draws
            learner.objective.probabilities = self._gives_chances
            self._local.learner = learner
        if self._threads and torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        made: TorchLearner = self._local.learner
        return made

    def clipper(self) -> TorchClipper:
        return TorchClipper(self.learner())

    def each[Job, Result](
        self, work: Callable[[Job], Result], jobs: Sequence[Job], collect: Callable[[Result], object]
    ) -> None:
        if self._threads:  # already within a job
            return super().each(work, jobs, collect)
        before = torch.get_num_threads()
        self._threads = max(thread_count() // len(jobs), 1) if self.threaded and jobs else thread_count()
        try:
            return super().each(work, jobs, collect)
        finally:
            self._threads = 0
            torch.set_num_threads(before)

    def given(self, w: Array) -> Any:
        module = copy.deepcopy(self.initial)
        self.packing.load(w, module)
        return module.to(self.device)

    def given_data(self, features: Array, labels: Array) -> tuple[Any, Any]:
        return self.learner().place(features), self.learner().place(labels)

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        return self.learner().seeded(seed)

    def outputs(self, w: Array, inputs: Array) -> Array:
        outputs = self.learner().outputs(w, inputs).reshape(len(inputs), -1)
        if self.classes and outputs.shape[1] == 1:
            outputs = np.hstack([1 - outputs if self._gives_chances else 0 * outputs, outputs])
        return np.log(outputs.clip(1e-30)) if self._gives_chances else outputs

    def own_loss(self, w: Array, inputs: Array, labels: Array) -> float:
        return self.learner().mean_loss(w, inputs, labels)
