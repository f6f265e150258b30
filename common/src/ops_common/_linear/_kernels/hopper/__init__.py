"""What the Gluon kernels of both delta rules share."""
