"""The steps of a strategy, one file a family. Importing this package registers them all."""

from fedmeld.steps import (  # noqa: F401
    averages,
    clipping,
    coordinate,
    distance,
    mixing,
    optimizers,
    privacy,
    sampling,
    spectral,
    weighting,
)
