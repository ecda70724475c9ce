"""The models that a simulation can train: built-in ones in NumPy, and any torch module."""
