"""Federated runs on one machine, driving the real `Server`."""
