"""Gluon twins for Hopper, bfloat16 and heads of up to 64."""
