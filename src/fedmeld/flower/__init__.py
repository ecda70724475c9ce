"""Flower adapters: `server` for the classic interface, `serverapp` for the Message one, `client` for a ClientApp."""

from importlib.util import find_spec

if find_spec("flwr") is None:
    raise ModuleNotFoundError("fedmeld.flower needs Flower: pip install 'flwr>=1.25'", name="flwr")
