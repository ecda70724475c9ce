"""Reading data, holding rows out, and dealing the rest to clients."""
