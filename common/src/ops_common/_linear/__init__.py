"""What the delta rules share, whatever their transition. This level needs only PyTorch."""
