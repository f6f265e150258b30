"""Finding a known fault of ptxas 12.8 in a kernel compiled for Hopper, with no GPU.

If a loop never changes the left operand of the matrix instruction HGMMA, ptxas may give its
registers to another value. Every turn after the first is then wrong.
"""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple


class _Instruction(NamedTuple):
    address: int
    text: str
    written: set[int]
    left: set[int]
    """The registers of an HGMMA's left operand."""


def _registers(operand: str, count: int) -> set[int]:
    match = re.match(r"R(\d+)", operand)
    return set(range(int(match[1]), int(match[1]) + count)) if match else set()


def _parse(address: str, text: str) -> _Instruction:
    name, _, rest = re.sub(r"^@\S+ ", "", text).partition(" ")
    operands = [x for x in rest.split(", ") if not re.fullmatch(r"P(\d|T)", x)] or [""]
    count, left = 1, set()
    if shape := re.match(r"HGMMA\.64x(\d+)", name):
        count, left = int(shape[1]) // 2, _registers(operands[1], 4)
    elif "SETP" in name:
        count = 0
    elif re.search(r"\.128|^LDSM.*\.4$|^HMMA", name):
        count = 4
    elif re.search(r"\.64|\.WIDE|^LDSM.*\.2$|^CS2R$", name):
        count = 2
    return _Instruction(int(address, 16), text, _registers(operands[0], count), left)


def faults_in(listing: str) -> list[str]:
    """In a listing from `cuobjdump -sass`, each HGMMA whose operand its loop writes too late."""
    code = [_parse(*line) for line in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", listing)]
    faults = []
    for end, branch in enumerate(code):
        target = re.search(r"BRA.*(0x\w+)", branch.text)
        # A barrier's retry lies out of line, and its jump back makes no loop.
        if target is None or any("SYNCS.PHASECHK" in x.text for x in code[end - 2 : end]):
            continue
        body = [x for x in code[:end] if x.address >= int(target[1], 16)]
        for i, x in enumerate(body):
            kept = x.left and x.left.difference(*(y.written for y in body[:i]))
            if kept and any(kept & y.written for y in body[i:]):
                faults.append(f"{x.address:x}: {x.text}")
    return faults


def miscompiled(kernel: Any) -> list[str]:
    """`faults_in` a compiled kernel, if it has Hopper's matrix instruction."""
    import triton

    if "wgmma" not in kernel.asm.get("ptx", ""):
        return []
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        return faults_in(subprocess.check_output(command, text=True))
