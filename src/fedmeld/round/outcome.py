"""A round's result, and what `run` and `run_stream` share on the way to it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np

from fedmeld.cohort.cohort import Cohort
from fedmeld.cohort.passes import NonFiniteError, Rows
from fedmeld.errors import DivergedError, RoundError, StrategyError, describe
from fedmeld.kernels.threads import single_blas_thread
from fedmeld.models.tensors import Array, Tensor
from fedmeld.round.checks import Entry
from fedmeld.round.intake import Admitted
from fedmeld.round.setting import Setting
from fedmeld.steps.base import Context, Filter, State


class Outcome(NamedTuple):
    """A round's result, not yet committed. Only `release` may turn it into something to show."""

    tensors: list[Tensor]
    """The new model. Its frozen and local tensors are the setting's own, not copies."""
    master: Array | None
    states: list[State]
    """Each step's new state."""
    weights: dict[str, float]
    """Each accepted client's, as it reported it."""
    metrics: dict[str, Mapping[str, float]]
    rejected: dict[str, str]
    size: int
    f: int
    norms: dict[str, float]
    shares: Callable[[], dict[str, float]]
    """Each client's coefficient in the result. It may cost a sample of the updates."""
    error: float | None = None
    """The relative error of cutting LoRA's products to a rank, if the model has any."""

    @staticmethod
    def of(
        setting: Setting, admitted: Admitted, contexts: Sequence[Context], tensors: list[Tensor], master: Array | None,
        accepted: Sequence[Entry], f: int, norms: dict[str, float], shares: Callable[[], dict[str, float]],
    ) -> "Outcome":  # fmt: skip
        rejected, metrics = _rejections(admitted, contexts), {entry.name: entry.metrics for entry in accepted}
        if 1 < setting.min_updates > len(accepted):
            raise RoundError(
                f"{len(accepted)} updates were accepted, and min_updates is {setting.min_updates}.{describe(rejected)}"
            )
        if sampler := setting.strategy.sampler:
            sampler.observe(metrics, contexts[0])
        states, weights = [context.state for context in contexts], {entry.name: entry.weight for entry in accepted}
        return Outcome(
            tensors,
            master,
            states,
            weights,
            metrics,
            {**admitted.repeated, **rejected},
            admitted.size,
            f,
            norms,
            shares,
        )


def _rejections(admitted: Admitted, contexts: Sequence[Context]) -> dict[str, str]:
    return {**admitted.rejected, **{name: why for context in contexts for name, why in context.rejected.items()}}


def require_updates(setting: Setting, count: int, admitted: Admitted, contexts: Sequence[Context]) -> None:
    """A round of fixed size goes on even if it is empty: stopping would itself tell something."""
    if not count and not setting.strategy.privacy.fixed_size:
        raise RoundError(f"No update is left to aggregate.{describe(_rejections(admitted, contexts))}")


def filtered(step: Filter, cohort: Cohort, context: Context) -> Cohort:
    result = step.apply(cohort, context) if len(cohort) else cohort
    if not isinstance(result, Cohort):
        raise StrategyError(f"The filter {step.name} must return a cohort, not {type(result).__name__}.")
    return result


@contextmanager
def computing(rows: Rows) -> Iterator[None]:
    """Overflow is found by the passes and not by NumPy's warnings, and BLAS leaves the cores to our threads."""
    tiny = rows.rows**2 * max(rows.size, rows.rows) < 2**17  # BLAS would use one thread anyway
    try:
        with np.errstate(all="ignore"), nullcontext() if tiny else single_blas_thread():
            yield
    except NonFiniteError:
        raise DivergedError("The new model or a step's state would not be finite in the model's dtype.") from None
