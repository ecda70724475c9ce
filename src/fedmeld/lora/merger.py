"""From adapters to the small models that a round merges, and from its result back to an adapter."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedmeld.errors import InvalidValueError, MismatchError, RoundError
from fedmeld.files.disk import Spool
from fedmeld.kernels import threads
from fedmeld.kernels.threads import single_blas_thread
from fedmeld.lora import products, stand_ins
from fedmeld.lora.adapter import Adapter, Product, Site, saved_name
from fedmeld.lora.config import inherited, merged_config
from fedmeld.lora.products import Factored
from fedmeld.models.tensors import FLOAT32, FLOAT64, Array, Tensor, read_whole
from fedmeld.strategy import Strategy

_PRODUCTS = "scaling·B·A"


class MergedAdapter(dict[str, Any]):
    """A merged adapter's tensors, under the names that PEFT saves them by."""

    config: dict[str, Any]
    """The content of its adapter_config.json."""
    error: float
    """The Frobenius norm of what was cut to reach `rank`, relative to that of the exact products."""


def checked_rank(rank: object) -> int | None:
    if rank is not None and (isinstance(rank, bool) or not isinstance(rank, int | np.integer) or rank < 1):
        raise InvalidValueError(f"rank must be a whole number, one or more, not {rank!r:.40}.")
    return None if rank is None else int(rank)


class Merger:
    """`adapters` are the clients', and then the base if there is one."""

    def __init__(self, adapters: Sequence[Adapter], names: Sequence[str], strategy: Strategy) -> None:
        self.adapters, self.strategy = adapters, strategy
        self.sites = _sites(adapters, names)
        has_base = len(adapters) > len(names)
        self.settings = inherited([adapter.config for adapter in (adapters[-1:] if has_base else adapters)])
        self.rows = stand_ins.stand_ins(self._gram())

    def _gram(self) -> Array:
        angles = stand_ins.needs_angles(self.strategy)

        def measure(module: str) -> Array:
            found = [adapter.products.get(module) for adapter in self.adapters]
            with np.errstate(all="ignore"):
                return products.gram(found) if angles else np.diag(products.squared_norms(found))

        total = np.zeros((len(self.adapters),) * 2)
        with np.errstate(all="ignore"), single_blas_thread():
            threads.run(measure, list(self.sites), total.__iadd__)
        return total

    def models(self) -> list[dict[str, Tensor]]:
        """For each adapter, its stand-in and its whole tensors, which the strategy takes as one vector."""
        return [{_PRODUCTS: row} | adapter.others for row, adapter in zip(self.rows, self.adapters, strict=True)]

    def adapter(self, merged: dict[str, Tensor], rank: int | None, spool: Spool) -> MergedAdapter:
        """The adapter that a merge of `models` stands for. Its factors are kept in the spool."""
        coefficients = stand_ins.coefficients(self.rows, read_whole(merged[_PRODUCTS]), self.strategy)
        chosen = [(adapter, c) for adapter, c in zip(self.adapters, coefficients.tolist(), strict=True) if c]
        modules = [module for module in self.sites if any(module in adapter.products for adapter, _ in chosen)]
        wide = all(product.b.dtype == FLOAT64 for adapter, _ in chosen for product in adapter.products.values())
        result, ranks, squares = MergedAdapter(), {}, np.zeros(2)

        def combine(module: str) -> tuple[str, Factored]:
            terms: list[tuple[Product, float]] = [(a.products[module], c) for a, c in chosen if module in a.products]
            return module, products.combination([term[0] for term in terms], [term[1] for term in terms], rank)

        def keep(done: tuple[str, Factored]) -> None:
            module, (b, a, *parts) = done
            b, a = (factor.astype(FLOAT64 if wide else FLOAT32) for factor in (b, a))
            if not np.isfinite(b).all():
                raise RoundError(f"The merged factors of {module!r} would not be finite in {b.dtype}.")
            result.update((name, spool.copy(t)) for name, t in self.sites[module].tensors(module, b, a).items())
            ranks[module] = len(a)
            squares[:] += parts

        with np.errstate(all="ignore"), single_blas_thread():
            threads.run(combine, modules, keep)
        result.update((saved_name(name, ranks), tensor) for name, tensor in merged.items() if name != _PRODUCTS)
        result.config = merged_config(self.settings, ranks)
        result.error = math.sqrt(squares[1] / squares.sum()) if rank and squares.any() else 0.0
        return result


def _sites(adapters: Sequence[Adapter], names: Sequence[str]) -> dict[str, Site]:
    sites: dict[str, Site] = {}
    for position, adapter in enumerate(adapters):
        for module, product in adapter.products.items():
            if (site := sites.setdefault(module, product.site)) != product.site:
                subject = f"Model {names[position]!r}" if position < len(names) else "The base model"
                raise MismatchError(
                    f"{subject}: the product of {module!r} has shape {product.site.outputs[:1] + product.site.inputs}, "
                    f"not {site.outputs[:1] + site.inputs}, or is of another kind of layer."
                )
    return sites
