"""Gluon twins of `forward`, `grad_q` and `grad_kv`, for Hopper.

One program stays on each SM. Its producer warp takes tiles of 128 tokens from a queue and
loads what they meet, and two consumer warpgroups each compute 64 of them. While one consumer
takes its exponentials, the other has the tensor cores.
"""
