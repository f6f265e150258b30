"""Finding known faults of ptxas 12.8 in a kernel compiled for Hopper, with no GPU.

All concern the matrix instruction HGMMA, and give wrong results or illegal accesses.
"""

import heapq
import re
import subprocess
import tempfile
from typing import Any, NamedTuple

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?)\s*;")
_GUARDED_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ +)?(.*?)\s*;")


class _Instruction(NamedTuple):
    address: int
    text: str
    written: set[int]
    left: set[int]
    """The registers of an HGMMA's left operand."""


def _registers(operand: str, count: int) -> set[int]:
    match = re.match(r"R(\d+)", operand)
    return set(range(int(match[1]), int(match[1]) + count)) if match else set()


def _result_size(name: str) -> int:
    """In registers."""
    if shape := re.match(r"HGMMA\.64x(\d+)", name):
        return int(shape[1]) // 2
    if "SETP" in name:
        return 0
    if re.search(r"\.128|^LDSM.*\.4$|^HMMA", name):
        return 4
    return 2 if re.search(r"\.64|\.WIDE|^LDSM.*\.2$|^CS2R$", name) else 1


def _parse(address: str, text: str) -> _Instruction:
    name, _, rest = text.partition(" ")
    operands = [x for x in rest.split(", ") if not re.fullmatch(r"P(\d|T)", x)] or [""]
    left = _registers(operands[1], 4) if name.startswith("HGMMA") else set()
    return _Instruction(int(address, 16), text, _registers(operands[0], _result_size(name)), left)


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
        if written := re.match(r"(\S+) (?:U?P\w, )?((U?)R(\d+)), (\S+)", text):
            name, target, uniform, first, source = written.groups()
            restored = name == "R2UR" and before.startswith(f"R2UR UR{int(first) - 1},")
            cleared = restored or (name in ("UMOV", "MOV", "R2UR") and source in zero)
            registers, before = _places(target, _result_size(name)), text if uniform else before
            zero = zero | registers if cleared else zero - registers
    return faults


class _Flow(NamedTuple):
    """What an instruction does to registers and to slots of the stack."""

    written: set[str]
    copied: set[str]
    """What it computes those from, if it may be moving an address."""
    descriptors: set[str]


def _places(operand: str, count: int = 1) -> set[str]:
    if slot := re.fullmatch(r"\[R1(?:\+(\w+))?\]", operand):
        return {f"[{int(slot[1] or '0', 16) + 4 * i}]" for i in range(count)}
    match = re.match(r"[-~]?(U?R)(\d+)", operand)
    return {f"{match[1]}{int(match[2]) + i}" for i in range(count)} if match else set()


def _flow(text: str) -> _Flow:
    name, _, rest = text.partition(" ")
    first, *others = [x for x in rest.split(", ") if not re.fullmatch(r"U?P(\d|T)", x)] or [""]
    count = _result_size(name)
    if descriptor := re.search(r"gdesc\[UR(\d+)", text):
        # With its left operand in registers, an HGMMA reads only the second of its two descriptors.
        read = range(2 if _places(others[0]) else 0, 4)
        return _Flow(_places(first, count), set(), {f"UR{int(descriptor[1]) + i}" for i in read})
    if name.startswith(("LDL", "STL")):
        return _Flow(_places(first, count), _places(others[0], count), set())
    moves = re.match(r"U?(MOV|IADD3|IMAD)|R2UR|VIADD", name)
    return _Flow(_places(first, count), set().union(*map(_places, others if moves else ())), set())


def _successors(code: list[tuple[str, str, str]]) -> list[list[int]]:
    """Warp specialisation jumps through a table, to the code that nothing else reaches."""
    index, found = {int(address, 16): i for i, (address, _, _) in enumerate(code)}, []
    for i, (_, guard, text) in enumerate(code):
        target = re.match(r"BRA.*(0x\w+)", text)
        ends = not guard and re.match(r"EXIT|BRX|BRA\S* 0x", text)
        following = [] if ends or i + 1 == len(code) else [i + 1]
        found.append(following + ([index[int(target[1], 16)]] if target else []))
    unreached = sorted(set(range(1, len(code))).difference(*found))
    return [unreached if x[2].startswith("BRX") else to for x, to in zip(code, found, strict=True)]


def skipped_descriptors(listing: str) -> list[str]:
    """Each HGMMA with a descriptor that some path to it never sets.

    Where two products share a tile whose address is known only at run time, ptxas may compute its
    descriptor at the first alone, though that is in a loop or a branch that can be skipped.
    """
    code = _GUARDED_LINE.findall(listing)
    flows, successors = [_flow(text) for _, _, text in code], _successors(code)
    known: dict[int, set[str]] = {0: set()}
    pending = [0]
    while pending:
        i = heapq.heappop(pending)
        before, flow = known[i], flows[i]
        after = before | flow.written if flow.copied <= before else before - flow.written
        for j in successors[i]:
            if j not in known or not known[j] <= after:
                known[j] = known.get(j, after) & after
                heapq.heappush(pending, j)
    return [
        f"reads {min(unset)} at {code[i][0].lstrip('0')}, which a skipped loop or branch sets"
        for i in sorted(known)
        if (unset := flows[i].descriptors - known[i])
    ]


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
