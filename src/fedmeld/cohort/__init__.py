"""The passes over a round's updates. Nothing here knows which rule calls it."""
