"""Differential privacy: the mechanism that clips, adds noise and counts, and the accountant behind it."""
