"""One module for each kind of model file. Readers leave the tensors on disk, and writers take them in chunks."""
