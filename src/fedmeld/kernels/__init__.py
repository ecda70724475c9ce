"""Tiles, threads and vector instructions. Nothing here knows of clients or names.

The compiled functions load on first use, so that importing this package does not import numba.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedmeld.kernels.dense import product as product
    from fedmeld.kernels.dense import row_dots as row_dots
    from fedmeld.kernels.memory import replace_ids_by_addresses as replace_ids_by_addresses
    from fedmeld.kernels.order import mean_in_window as mean_in_window
    from fedmeld.kernels.order import mean_near_median as mean_near_median
    from fedmeld.kernels.products import add_lower_gram as add_lower_gram
    from fedmeld.kernels.products import mirror_lower as mirror_lower
    from fedmeld.kernels.streams import add_squares as add_squares
    from fedmeld.kernels.streams import combine as combine
    from fedmeld.kernels.streams import descend as descend
    from fedmeld.kernels.streams import gather as gather
else:
    _HOMES = {
        "product": "dense",
        "row_dots": "dense",
        "replace_ids_by_addresses": "memory",
        "mean_in_window": "order",
        "mean_near_median": "order",
        "add_lower_gram": "products",
        "mirror_lower": "products",
        "add_squares": "streams",
        "combine": "streams",
        "descend": "streams",
        "gather": "streams",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(name)
        globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]
