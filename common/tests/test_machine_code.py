"""The search for a matrix instruction whose operand a loop overwrites."""

import pytest

from ops_common.testing._machine_code import faults_in

SET = "LDSM.16.M88.4 R8, [R2]"
MULTIPLY = "HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR4], R24"
REUSE = "FMUL R10, R3, R4"
OTHER = "FMUL R12, R10, R4"


def listing(*lines):
    """The loop starts at the second line."""
    code = [*lines, "@P0 BRA 0x10"]
    return "\n".join(f"/*{16 * i:04x}*/  {line} ;" for i, line in enumerate(code))


def test_an_operand_set_before_the_loop_and_overwritten_in_it():
    assert faults_in(listing(SET, MULTIPLY, REUSE)) == [f"10: {MULTIPLY}"]


@pytest.mark.parametrize(
    "lines", [(SET, MULTIPLY, OTHER), (OTHER, SET, MULTIPLY, REUSE)], ids=["kept", "set_anew"]
)
def test_sound_loops(lines):
    assert faults_in(listing(*lines)) == []
