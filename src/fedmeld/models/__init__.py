"""What a model is made of: its container, its tensors and their roles. Nothing here knows of files or algorithms."""
