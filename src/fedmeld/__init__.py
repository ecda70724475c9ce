"""Federated-learning aggregation: exact, safe by default, and fast.

Names load on first use, so that importing the package costs a client or `fedmeld --help` nothing.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from fedmeld.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if (name.startswith("_") or not name.isidentifier()) and name != "__all__":
            raise AttributeError(name)
        if find_spec(f"fedmeld.{name}"):
            return import_module(f"fedmeld.{name}")
        api = import_module("fedmeld.api")
        globals().update({public: getattr(api, public) for public in api.__all__}, __all__=api.__all__)
        if name not in globals():
            raise AttributeError(f"module 'fedmeld' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
