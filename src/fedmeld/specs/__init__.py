"""Frozen, typed settings with a name and a text form: steps, attacks, partitions and built-in models."""
