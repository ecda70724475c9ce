"""The stateful server: the model, the round, every step's state and the round report."""
