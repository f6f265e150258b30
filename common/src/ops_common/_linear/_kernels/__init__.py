"""The Triton code that the delta rules share."""
