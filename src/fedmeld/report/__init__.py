"""Comparisons and runs as one offline page, and as tables and figures for elsewhere."""
