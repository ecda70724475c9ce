"""The user's batches, as a block of one."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain, islice, repeat
from typing import Any

import numpy as np

from fedmeld.client.learner import Batch, Feed
from fedmeld.client.plan import Plan
from fedmeld.errors import InvalidValueError
from fedmeld.models.tensors import Array


class Loader(Feed):
    def __init__(self, source: Iterable[Any], for_module: bool) -> None:
        self.source = list(source) if isinstance(source, Iterator) else source  # it must last for every epoch
        self.for_module, self.epoch_rows = for_module, 0
        self.others = islice(self._epochs(None), 1, None)  # one ahead, in case the loader does not shuffle

    def batches(self, plan: Plan) -> tuple[Array, Iterator[Batch]]:
        batches = islice(self._epochs(None), plan.local_steps) if plan.local_steps else self._epochs(plan.epochs)
        return np.zeros(1, np.int64), batches

    def another(self, clients: Array) -> Batch:
        return next(self.others)

    def rows(self) -> int:
        if not self.epoch_rows and isinstance(sampler := getattr(self.source, "sampler", None), Sized):
            return len(sampler)
        return self.epoch_rows or sum(int(batch.counts[0]) for batch in self._epoch())

    def _epochs(self, count: int | None) -> Iterator[Batch]:
        return chain.from_iterable(self._epoch() for _ in (range(count) if count else repeat(0)))

    def _epoch(self) -> Iterator[Batch]:
        rows = 0
        for item in self.source:
            batch = self._batch(item)
            rows += int(batch.counts[0])
            yield batch
        if not rows:
            raise InvalidValueError("There are no batches to train on.")
        self.epoch_rows = rows

    def _batch(self, item: Any) -> Batch:
        inputs, targets = self.parts(item)
        if not self.for_module:
            return Batch(item, None, np.array([rows_in(item)]), 0)
        import torch

        return Batch([inputs], [targets], np.array([rows_in(targets)]), int(torch.randint(2**62, ())))

    def parts(self, item: Any) -> tuple[Any, Any]:
        """Inputs and targets. A dict of a module's arguments counts as targets, and a function's batch as inputs."""
        if not self.for_module:
            return item, None
        if isinstance(item, Mapping):
            return None, item
        if not isinstance(item, list | tuple) or len(item) != 2:
            raise InvalidValueError(
                f"Each batch must be a pair (inputs, targets) or a dict, not {type(item).__name__}. "
                "For other batches, keep your own loop and use Client.correcting."
            )
        return item[0], item[1]


def rows_in(batch: Any) -> int:
    """The length of its first array, or of a dict's labels."""
    if isinstance(batch, Mapping) and batch:
        return rows_in(batch["labels"]) if "labels" in batch else max(map(rows_in, batch.values()))
    if isinstance(batch, list | tuple) and batch:
        return len(batch[0]) if isinstance(batch[0], list | tuple) else rows_in(batch[0])
    return len(batch) if getattr(batch, "shape", ()) else 1
