"""LoRA as a view of the ordinary round: steps see each pair of factors as its product, which is then factored again.

In the view a product has its B's place in the model, and A is left out.
"""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from statistics import median_low

import numpy as np

from fedmeld.cohort.geometry import LARGEST_SQUARED_NORM
from fedmeld.errors import ModelError
from fedmeld.kernels import threads
from fedmeld.models.adapters import Scaled, scalings_of
from fedmeld.models.layout import Layout
from fedmeld.models.tensors import FLOAT32, FLOAT64, Array, DType, OnDisk, Tensor, is_floating, largest, read_whole
from fedmeld.round import coordinates
from fedmeld.round.factoring import factored
from fedmeld.round.intake import Admitted
from fedmeld.round.outcome import Outcome, computing
from fedmeld.round.output import Sink, assign, under_all_names
from fedmeld.round.products import Factors, Formed, Product, as_factors, combination
from fedmeld.round.setting import Setting

type Run = Callable[[Setting, Admitted, Sink | None], Outcome]


def on_products(run: Run, setting: Setting, admitted: Admitted, sink: Sink | None) -> Outcome:
    """Run the round on the products. A sink gets each factor in one piece, in its shape."""
    with computing(admitted.rows), threads.single_blas_thread():
        view = _View(setting, admitted, keeps_frozen=sink is not None)
        result = _Result(setting, view, sink)
        return result.finished(run(view.setting, view.admitted, result.put))


def _result_dtype(setting: Setting, factor: int) -> DType:
    """An exact merge is not rounded to 16 bits."""
    dtype = setting.layout.dtypes[factor]
    return FLOAT32 if setting.rank == "exact" and dtype != FLOAT64 else dtype


class _View:
    """The round's setting and updates, with products in place of factors."""

    def __init__(self, setting: Setting, admitted: Admitted, keeps_frozen: bool) -> None:
        self.pairs, entries = setting.layout.pairs, admitted.entries
        self.scalings = scalings_of(dict(setting.layout.roles.about), [pair.layer for pair in self.pairs])
        models = [entry.tensors for entry in entries] + ([] if setting.base is None else [setting.base])
        self.products = list(map(self.products_of, models))
        """By model, with the global one last, and then by layer."""
        self.coordinates = None
        if coordinates.suffice(setting, len(entries)):
            self.coordinates = coordinates.coordinates(setting, list(zip(*self.products, strict=True)))
        seen = [self._seen(model, self.products[row], row) for row, model in enumerate(models)]
        self.setting = replace(
            setting, layout=self._layout(setting, keeps_frozen), base=setting.base and seen[-1], master=None,
            trusted=setting.trusted and self._seen(setting.trusted, self.products_of(setting.trusted), 0),
            remembers=setting.remembers and self.coordinates is None,  # coordinates mean nothing in a later round
        )  # fmt: skip
        entries = [replace(entry, tensors=model, deltas=None) for entry, model in zip(entries, seen, strict=False)]
        limit = min(largest(_result_dtype(setting, pair.b)) for pair in self.pairs)
        self.admitted = self._measured(admitted._replace(entries=entries), min(limit, math.sqrt(LARGEST_SQUARED_NORM)))
        usable = [row for row, entry in enumerate(entries) if entry.name not in self.admitted.rejected]
        self.clients = [row for row in usable if entries[row].weight] or usable

    def products_of(self, model: Sequence[Tensor]) -> list[Product]:
        return [Product(pair, model, scaling) for pair, scaling in zip(self.pairs, self.scalings, strict=True)]

    def _seen(self, model: Sequence[Tensor], products: Sequence[Product], row: int) -> list[Tensor]:
        if self.coordinates is not None:
            return [self.coordinates[row] if k == self.pairs[0].b else tensor for k, tensor in enumerate(model)]
        # Beside a file's tensors, the products would be computed in pages as large as a file's.
        seen = [
            Scaled(tensor, 1) if isinstance(tensor, OnDisk) and is_floating(tensor.dtype) else tensor
            for tensor in model
        ]
        factors = lru_cache(threads.thread_count())(Product.factors)
        for product in products:
            seen[product.pair.b] = Formed(product, factors)
        return seen

    def _layout(self, setting: Setting, keeps_frozen: bool) -> Layout:
        layout, roles = setting.layout, setting.layout.roles
        shapes, dtypes = list(layout.shapes), list(layout.dtypes)
        for index in layout.trained.indices if setting.master is not None else ():
            dtypes[index] = layout.trained.precision
        shown = self.pairs if self.coordinates is None else self.pairs[:1]
        for pair in shown:
            shapes[pair.b] = pair.sides if self.coordinates is None else self.coordinates.shape[1:]
            dtypes[pair.b] = layout.trained.precision if self.coordinates is None else FLOAT64
        hidden = {layout.names[index] for index in layout.factors - {pair.b for pair in shown}}
        local = roles.local | hidden | (frozenset() if keeps_frozen else roles.frozen)
        ties = tuple(tie for tie in roles.ties if layout.places[tie[1]] not in layout.factors)
        local |= {name for name, _ in set(roles.ties) - set(ties)}
        roles = roles._replace(frozen=roles.frozen - local, local=local, ties=ties, pairs=(), about=())
        return Layout(layout.names, tuple(shapes), tuple(dtypes), roles)

    def _measured(self, admitted: Admitted, limit: float) -> Admitted:
        """Finite factors can still have a product that is too large, and the norms to report are the products'."""
        setting, entries, norms, rejected = self.setting, admitted.entries, None, dict(admitted.rejected)
        rows = setting.rows(setting.layout.trained, [entry.tensors for entry in entries])
        if admitted.norms is not None and entries:
            norms = np.sqrt(setting.passes.squared_norms(rows, setting.origin))
            fits = norms <= limit
            if not fits.all():
                rejected |= {
                    entries[row].name: "its products scaling·B·A overflow" for row in np.flatnonzero(~fits).tolist()
                }
                entries, norms = [entries[row] for row in np.flatnonzero(fits).tolist()], norms[fits]
                rows = setting.rows(setting.layout.trained, [entry.tensors for entry in entries])
        return admitted._replace(entries=entries, rows=rows, centre=setting.origin, norms=norms, rejected=rejected)


class _Result:
    """Gathers the view's new model, and factors each product as soon as it is whole."""

    def __init__(self, setting: Setting, view: _View, sink: Sink | None) -> None:
        self.setting, self.view, self.sink, part = setting, view, sink, setting.layout.trained
        self.layers = {pair.b: layer for layer, pair in enumerate(view.pairs)}
        self.tensors: dict[int, Array] = {}
        self.filled: dict[int, int] = {}
        self.squares = np.zeros((len(view.pairs), 2))
        self.turn = threading.Lock()
        self.master = None if setting.master is None else setting.master.copy()
        self.masters = {} if self.master is None else {
            index: values.reshape(setting.layout.shapes[index])
            for index, values in zip(part.indices, np.split(self.master, part.starts[1:-1]), strict=True)
        }  # fmt: skip
        if self.masters:
            self.exact = view.products_of([self.masters.get(k, sent) for k, sent in enumerate(setting.kept)])

    def put(self, index: int, start: int, values: Array) -> None:
        view, layout = self.view, self.view.setting.layout
        if self.sink and index not in self.layers:
            return self.sink(index, start, values)
        with self.turn:
            if index not in self.tensors:
                self.tensors[index] = np.empty(layout.shapes[index], layout.dtypes[index])
            self.tensors[index].reshape(-1)[start : start + len(values)] = values
            self.filled[index] = self.filled.get(index, 0) + len(values)
            whole = self.filled[index] == self.tensors[index].size
        if whole and index in self.layers and view.coordinates is None:
            layer, matrix = self.layers[index], self.tensors.pop(index).astype(FLOAT64)
            if terms := self._unsent(layer):
                matrix += np.matmul(*combination(view.pairs[layer], terms))
            self._factor(layer, as_factors(matrix))
        return None

    def finished(self, outcome: Outcome) -> Outcome:
        setting, view, layout = self.setting, self.view, self.setting.layout
        if view.coordinates is not None:
            found = coordinates.coefficients(view.coordinates, self.tensors.pop(view.pairs[0].b))
            chosen = np.flatnonzero(found).tolist()

            def combine(layer: int) -> None:
                terms = [(view.products[row][layer], found[row]) for row in chosen] + self._unsent(layer)
                self._factor(layer, combination(view.pairs[layer], terms))

            threads.run(combine, range(len(view.pairs)))
        for index in (self.masters.keys() & self.tensors.keys()) - layout.factors:
            unsent = self.masters[index].astype(FLOAT64) - read_whole(setting.kept[index]).astype(FLOAT64)
            self._keep(index, self.tensors[index] + unsent, layout.dtypes[index])
        kept, lost = self.squares.sum(axis=0).tolist()
        tensors = [] if self.sink else [self._tensor(layout.ties.get(k, k)) for k in range(len(layout.names))]
        return outcome._replace(tensors=tensors, master=self.master, error=math.sqrt(lost / ((kept + lost) or 1)))

    def _tensor(self, index: int) -> Tensor:
        layout = self.setting.layout
        if index in self.tensors:
            return self.tensors[index]
        return (
            self.setting.kept[index]
            if all(layout.shapes[index])
            else np.empty(layout.shapes[index], layout.dtypes[index])
        )

    def _unsent(self, layer: int) -> list[tuple[Product, float]]:
        """What the master copy has beyond the 16-bit factors that the clients got."""
        return [(self.exact[layer], 1.0), (self.view.products[-1][layer], -1.0)] if self.masters else []

    def _factor(self, layer: int, product: Factors) -> None:
        setting, pair, scaling = self.setting, self.view.pairs[layer], self.view.scalings[layer]
        rows = setting.strategy.privacy.withhold(self.view.clients, []) or [-1]
        like = [self.view.products[row][layer] for row in rows]
        b, a, *self.squares[layer] = factored(*product, setting.rank, like, setting.layout.trained.precision)
        if pair.alpha is not None:
            owners = like if setting.base is None else [self.view.products[-1][layer]]
            usual = median_low(owner.scaling for owner in owners)
            alpha = np.full(setting.layout.shapes[pair.alpha], usual * len(a)).astype(setting.layout.dtypes[pair.alpha])
            scaling = float(alpha.item()) / len(a)
            self._keep(pair.alpha, alpha.astype(FLOAT64), alpha.dtype)
        if not 0 < abs(scaling) < math.inf:
            raise ModelError(f"The scaling of {pair.layer!r} is {scaling}, so no factors give the merged product.")
        b_dtype, a_dtype = _result_dtype(setting, pair.b), _result_dtype(setting, pair.a)
        excess = max(2 * np.abs(b).max(initial=0) / abs(scaling) / largest(b_dtype), 1)  # A takes what B cannot hold
        b, a = pair.tensors(b / (scaling * excess), a * excess)
        self._keep(pair.b, b, b_dtype)
        self._keep(pair.a, a, a_dtype)

    def _keep(self, index: int, values: Array, dtype: DType) -> None:
        tensor = np.empty(values.shape, dtype)
        if index in self.masters:
            self.masters[index][...] = values
            values = self.masters[index].astype(FLOAT64)
        if values.size:
            assign(tensor.reshape(-1), values.reshape(-1))
        if self.sink:
            under_all_names(self.sink, self.setting.layout)(index, 0, tensor)
        else:
            self.tensors[index] = tensor
