"""Gluon twins for Hopper and bfloat16: of every kernel up to K = 64, and `gradients` above that.

Only `backward` has a producer warp. Up to K = 64, two or more programs of the others share an SM.
"""
