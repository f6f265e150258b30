"""Gluon twins of the scans and of `gradients`, for Hopper and keys of 65 to 128.

All are bound by memory. A producer warp keeps the loads in flight, whatever the two consumers of
four warps are doing, and no operand is read twice.
"""
