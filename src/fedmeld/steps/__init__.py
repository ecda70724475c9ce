"""The steps of a strategy, one file a family. Importing this package registers them all."""

from fedmeld.steps import (  # noqa: F401
    averages,
    backdoors,
    ban,
    clients,
    clipping,
    coordinate,
    distance,
    dp_sgd,
    mixing,
    optimizers,
    personal,
    privacy,
    sampling,
    screening,
    spectral,
    weighting,
)
