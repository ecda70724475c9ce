"""The searches and iterations that rules run on small matrices."""
