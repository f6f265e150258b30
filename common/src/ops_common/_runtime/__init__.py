"""The host's side of an op: checks, launch settings, operators, plans and collectives.

Importing these modules does not import Triton.
"""
