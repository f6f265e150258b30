"""Gluon twins for Hopper and bfloat16: of all stages up to 64 keys, and of `gradients` to 128.

They have no producer warp. Instead, up to 64 keys, two or more programs share an SM.
"""
