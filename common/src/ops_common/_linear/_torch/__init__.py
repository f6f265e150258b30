"""The PyTorch code that the delta rules share."""
