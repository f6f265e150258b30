"""Finding known faults of ptxas 12.8 in a kernel compiled for Hopper, with no GPU.

All concern the matrix instruction HGMMA, and give wrong results or illegal accesses.
"""

import itertools
import re
import subprocess
import tempfile
from typing import Any, NamedTuple

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?)\s*;")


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
    name, _, rest = text.partition(" ")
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


def lost_operands(listing: str) -> list[str]:
    """In a listing from `cuobjdump -sass`, each HGMMA whose operand its loop writes too late.

    If a loop never changes the left operand, ptxas may give its registers to another value.
    """
    code = [_parse(*line) for line in _LINE.findall(listing)]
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
                faults.append(f"loses an operand at {x.address:x}: {x.text}")
    return faults


def unset_descriptors(listing: str) -> list[str]:
    """Each descriptor of a tile in shared memory whose upper half comes from a stray register.

    That half is a constant added to zero. Where tiles of two widths take turns at one address,
    ptxas may add the second's to a register before it has cleared it. A whole descriptor that
    comes back from ordinary registers is sound.
    """
    zero, faults, before = {"URZ"}, [], ""
    for address, text in _LINE.findall(listing):
        added = re.match(r"UIADD3\.X UR\d+, (UR\d+), -?0x\w{8},", text)
        if added and added[1] not in zero:
            faults.append(f"reads an unset register at {address.lstrip('0')}: {text}")
        if written := re.match(r"(\S+) (?:U?P\w, )?UR(\d+), (\S+)", text):
            name, first, source = written[1], int(written[2]), written[3]
            restored = name == "R2UR" and before.startswith(f"R2UR UR{first - 1},")
            cleared, before = restored or (name == "UMOV" and source in zero), text
            count = 2 if re.search(r"\.64|\.WIDE", name) else 1
            registers = {f"UR{first + i}" for i in range(count)}
            zero = zero | registers if cleared else zero - registers
    return faults


def _descriptors_read(text: str) -> str:
    """With its left operand in registers, an HGMMA reads only the second of its two descriptors."""
    return (
        re.sub(r"(?<=gdesc\[UR)\d+", lambda x: str(int(x[0]) + 2), text)
        if _parse("0", text).left
        else text
    )


def _first_uses(code: list[tuple[int, str]]) -> tuple[dict[int, int], set[int]]:
    """The uniform registers that are read before any write, each with its address, and the rest."""
    read: dict[int, int] = {}
    written: set[int] = set()
    for address, text in code:
        target = re.match(r"(\S+) (?:U?P\w, )?UR(\d+)(.*)", text)
        for register in map(int, re.findall(r"UR(\d+)", target[3] if target else text)):
            if register not in written:
                read.setdefault(register, address)
        if target:
            count = 2 if re.search(r"\.64|\.WIDE", target[1]) else 1
            written |= {int(target[2]) + i for i in range(count)} - set(read)
    return read, written


def skipped_descriptors(listing: str) -> list[str]:
    """Each descriptor that a loop sets, and the next loop reads, though the first may be skipped.

    ptxas may do that where both multiply one tile, whose address is known only at run time.
    """
    code = [(int(address, 16), _descriptors_read(text)) for address, text in _LINE.findall(listing)]
    jumps = [
        (address, int(target[1], 16))
        for i, (address, text) in enumerate(code)
        if (target := re.search(r"BRA.*(0x\w+)", text))
        and not any("SYNCS.PHASECHK" in x for _, x in code[i - 2 : i])
    ]
    loops = sorted((end, start) for end, start in jumps if start < end)
    faults = []
    for (end, start), (last, following) in itertools.pairwise(loops):
        if any(address < start and end < target <= following for address, target in jumps):
            body = [x for x in code if start <= x[0] < end]
            used = {int(x) for _, text in body for x in re.findall(r"gdesc\[UR(\d+)", text)}
            read = _first_uses([x for x in code if end < x[0] < last])[0]
            stale = sorted(used & _first_uses(body)[1] & set(read))
            faults += [f"reads UR{x} at {read[x]:x}, which a skipped loop sets" for x in stale]
    return faults


def dropped_products(listing: str) -> list[str]:
    """Each HGMMA that ptxas has emptied, having folded its result's uses to a constant.

    No kernel here discards a product, so that folding was wrong.
    """
    return [
        f"drops a product at {address.lstrip('0')}: {text}"
        for address, text in _LINE.findall(listing)
        if re.match(r"HGMMA\S* RZ, gdesc\[URZ\]", text)
    ]


def miscompiled(kernel: Any) -> list[str]:
    """What a compiled kernel has of these faults."""
    import triton

    if "wgmma" not in kernel.asm.get("ptx", ""):
        return []
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        listing = subprocess.check_output(command, text=True)
    searches = lost_operands, unset_descriptors, skipped_descriptors, dropped_products
    return [fault for search in searches for fault in search(listing)]
