"""Our lines go into Flower's log, which is the one that `flwr run --stream` shows."""

import logging

logger = logging.getLogger("flwr.fedmeld")

_COUNTS = ("configure_fit: strategy sampled", "aggregate_fit: received")


def _without_counts(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(_COUNTS)


def hide_counts(hidden: bool) -> None:
    """Flower's classic loop logs the size of each round, which a secret draw must not give away."""
    flower = logging.getLogger("flwr")
    flower.addFilter(_without_counts) if hidden else flower.removeFilter(_without_counts)
