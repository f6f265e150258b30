"""Gluon twins for Hopper and bfloat16: of every kernel up to K = 64, and `gradients` above that.

`scan` and `backward` have a producer warp.
"""
