"""Gluon twins for Hopper and bfloat16: of every kernel up to K = 64, and `gradients` up to 128.

They have no producer warp. Instead, up to K = 64, two or more programs share an SM.
"""
