"""Gluon twins for Hopper and bfloat16.

Up to K = 64 every kernel has one, and `scan` and `backward` have a producer warp. Up to K = 128
there are `prepare`, `wide_scan` and `gradients`.
"""
