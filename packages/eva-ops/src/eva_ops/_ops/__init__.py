"""The public ops, one to a file, with their argument checks and autograd."""
