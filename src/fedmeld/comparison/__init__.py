"""`compare`: a grid of simulated runs, and which strategy they recommend."""
