"""The public ops, with their argument checks, operators and autograd."""
