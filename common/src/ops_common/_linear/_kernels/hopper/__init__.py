"""What the Gluon kernels of the delta rules share."""
