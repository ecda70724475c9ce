"""The keys under which a server and its clients exchange what Flower has no field for."""

INSTRUCTIONS = "fedmeld.instructions"
"""To the client: bytes in the classic config, or a second ArrayRecord."""

CLASSIC_MU, MESSAGE_MU = "proximal_mu", "proximal-mu"

NOTES = "fedmeld"
"""From the client: the ConfigRecord that holds the keys below. In the classic interface they are metrics."""

NAME, STEPS, LR, LOST_STATE = "fedmeld.name", "fedmeld.steps", "fedmeld.lr", "fedmeld.lost_state"
OURS = frozenset({NAME, STEPS, LR, LOST_STATE})

PLAIN_NAME = "name"
"""Where a plain Flower client may echo its name, and where `node_config` has it."""
