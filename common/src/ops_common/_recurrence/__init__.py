"""What every linear recurrence needs, whatever its transition.

`operator`, `plan`, `relay` and `gather` need only PyTorch, as do `stepper`, `pools` and `loop`,
which serve the recurrent ops. The other modules hold Triton code.
"""
