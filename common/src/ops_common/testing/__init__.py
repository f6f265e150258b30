"""The test kit: example inputs for an op, and its errors against a float64 reference."""

from ops_common.testing._accuracy import assert_accurate, compare
from ops_common.testing._examples import Example, Sizes, make_example

__all__ = ["Example", "Sizes", "assert_accurate", "compare", "make_example"]
