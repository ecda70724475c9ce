"""A Flower app in which each site has its own CSV file."""
