"""Training on a client: the local loop, what gives it gradients, and `Client` for a real device."""
