"""Models on disk: formats, Hugging Face folders, and outputs that appear whole or not at all."""
