"""Containers, files and layouts. Nothing here knows of any algorithm."""
