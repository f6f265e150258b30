"""What every chunked linear recurrence needs, whatever its transition.

`plan` and `gather` need only PyTorch. The other modules hold Triton code.
"""
