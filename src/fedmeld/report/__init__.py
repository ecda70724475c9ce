"""Offline pages, with their tables and figures."""
