"""One round, from checked updates to the next model. `aggregate` and `Server` both run it."""
