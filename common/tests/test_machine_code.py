"""The search for the known faults of ptxas."""

import pytest

from ops_common.testing._machine_code import (
    dropped_products,
    lost_operands,
    skipped_descriptors,
    unset_descriptors,
)

SET = "LDSM.16.M88.4 R8, [R2]"
MULTIPLY = "HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR4], R24"
REUSE = "FMUL R10, R3, R4"
OTHER = "FMUL R12, R10, R4"


def listing(*lines):
    """The loop starts at the second line."""
    code = [*lines, "@P0 BRA 0x10"]
    return "\n".join(f"/*{16 * i:04x}*/  {line} ;" for i, line in enumerate(code))


def test_an_operand_set_before_the_loop_and_overwritten_in_it():
    assert lost_operands(listing(SET, MULTIPLY, REUSE)) == [f"loses an operand at 10: {MULTIPLY}"]


@pytest.mark.parametrize(
    "lines", [(SET, MULTIPLY, OTHER), (OTHER, SET, MULTIPLY, REUSE)], ids=["kept", "set_anew"]
)
def test_sound_loops(lines):
    assert lost_operands(listing(*lines)) == []


CLEAR = "UMOV UR5, URZ"
DESCRIBE = "UIADD3.X UR9, UR5, -0x7fffffe0, URZ, UP0, !UPT"


@pytest.mark.parametrize(
    "lines",
    [
        (OTHER, OTHER, DESCRIBE, CLEAR),
        (CLEAR, "ULDC.64 UR4, c[0x0][0x208]", DESCRIBE),
        (CLEAR, "R2UR UR5, R9", DESCRIBE),
    ],
    ids=["cleared_late", "overwritten", "half_restored"],
)
def test_a_descriptor_from_an_unset_register(lines):
    assert unset_descriptors(listing(*lines)) == [f"reads an unset register at 20: {DESCRIBE}"]


@pytest.mark.parametrize(
    "lines",
    [
        (CLEAR,),
        ("UMOV UR7, URZ", "UMOV UR5, UR7"),
        ("R2UR UR4, R8", "R2UR UR5, R9"),
        (CLEAR, "MOV R9, UR5", "UMOV UR5, 0x1", "R2UR UR5, R9"),
    ],
)
def test_sound_descriptors(lines):
    assert unset_descriptors(listing(*lines, DESCRIBE)) == []


SHARED = "HGMMA.64x64x16.F32.BF16 R24, gdesc[UR4], R24"


def around_a_branch(guard="@P1 BRA 0x70", first=("R2UR UR4, R8",), second=(OTHER,), last=SHARED):
    """Both products' other descriptors are set at the start."""
    code = ["ULDC.64 UR6, c[0x0][0x8]", "UMOV UR5, URZ", "LDS R8, [R2]", guard]
    code += [*first, *[OTHER] * (3 - len(first)), *second, last, "EXIT"]
    return "\n".join(f"/*{16 * i:04x}*/  {line} ;" for i, line in enumerate(code))


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"first": ["R2UR UR4, R8", SHARED, "@P0 BRA 0x40"]},
        {"first": ["IADD3 R6, P0, R8, 0x2, RZ"], "second": ["R2UR UR4, R6"]},
        {"first": ["STL [R1+0x8], R8"], "second": ["LDL.LU R6, [R1+0x8]", "R2UR UR4, R6"]},
    ],
    ids=["branch", "loop", "by_a_register", "spilled"],
)
def test_a_descriptor_from_skipped_code(change):
    (fault,) = skipped_descriptors(around_a_branch(**change))
    assert fault.startswith("reads UR4 at ")
    assert skipped_descriptors(around_a_branch(**change, guard=OTHER)) == []


@pytest.mark.parametrize(
    "change", [{"second": ["R2UR UR4, R8"]}, {"last": MULTIPLY}], ids=["set_anew", "not_read"]
)
def test_sound_code_after_a_branch(change):
    assert skipped_descriptors(around_a_branch(**change)) == []


def test_a_product_that_was_emptied():
    emptied = "HGMMA.64x8x16.F16 RZ, gdesc[URZ], RZ, !UPT, gsb0"
    assert dropped_products(listing(SET, emptied, MULTIPLY)) == [
        f"drops a product at 10: {emptied}"
    ]
