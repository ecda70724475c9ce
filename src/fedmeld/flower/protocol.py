"""The keys under which a server and its clients exchange what Flower has no field for."""

INSTRUCTIONS = "fedmeld.instructions"
"""To the client: bytes in the classic config, or a second ArrayRecord."""

CLASSIC_MU, MESSAGE_MU = "proximal_mu", "proximal-mu"

NOTES = "fedmeld"
"""From the client: the ConfigRecord that holds the keys below. In the classic interface they are metrics."""

PREFIX = "fedmeld."
"""Of the client's name, and of each of an update's extras."""
NAME, STEPS = f"{PREFIX}name", f"{PREFIX}steps"

CLIP, CLIPPED = f"{PREFIX}clip", f"{PREFIX}clipped"
"""For a private sum under SecAgg+: how to clip, in the classic config; and that it was done, in the metrics."""

PLAIN_NAME = "name"
"""Where a plain Flower client may echo its name, and where `node_config` has it."""
