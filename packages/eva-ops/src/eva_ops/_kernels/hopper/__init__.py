"""Gluon twins of `forward`, `grad_q` and `grad_kv`, for Hopper.

They are persistent, with one program on each SM. Its producer warp takes tiles of 128 tokens from
a queue and loads their operands, and two consumer warpgroups each compute 64 of the tokens. As in
FlashAttention-3, one consumer's softmax overlaps the other's use of the tensor cores.
"""
