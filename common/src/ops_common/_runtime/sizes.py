"""Rounding sizes on the host."""

# Triton compiles one variant for integers that 16 divides and one for the rest. Keeping every
# stride and width in the first class gives vector loads, and no compilation for a new length.
ALIGNMENT = 16


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def padded(width: int) -> int:
    return cdiv(width, ALIGNMENT) * ALIGNMENT


def block_width(width: int) -> int:
    """The width of a tile that holds `width` columns."""
    return max(ALIGNMENT, 1 << (int(width) - 1).bit_length())
