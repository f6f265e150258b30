"""What every chunked linear recurrence needs, whatever its transition.

`operator`, `plan` and `gather` need only PyTorch. The other modules hold Triton code.
"""
