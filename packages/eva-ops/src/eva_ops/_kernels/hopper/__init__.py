"""Gluon twins of `forward` and `grad_q`, for Hopper.

One program stays on each processor. Its producer warp takes tiles of 128 queries from a queue and
loads their keys, and two consumers of four warps each compute 64 queries. While one consumer takes
its exponentials, the other has the tensor cores.
"""
