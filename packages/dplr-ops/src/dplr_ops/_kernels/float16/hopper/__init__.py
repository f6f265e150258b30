"""Gluon twins for Hopper and float16, with keys of up to 128 and a decay of any type."""
