"""Gluon twins of `prepare`, the scans and `gradients`, for Hopper and K from 65 to 128.

All are memory-bound, and read no operand twice. In the scans and `gradients` a producer warp
keeps the loads in flight, whatever the two consumer warpgroups are doing.
"""
