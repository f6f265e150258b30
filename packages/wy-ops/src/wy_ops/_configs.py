"""Launch settings for the kernels, as `Config(resident, streamed, warps, stages)`.

The key size picks the entry, or for `wy_prepare` the larger head size. `resident` is the values
that a scan's program holds, and `streamed` the columns that the other kernels take at a time.
sm_90's 16-bit entries were tuned on an H100, mostly at size 128. The rest only fit shared memory.

Tiles do not shrink for small heads, so that every tile shape can be tested on a GPU. That matters:
Triton 3.6 compiled `represent` wrongly for an H100 at 32 columns and one stage, and 3.7.1 gives
illegal accesses there in kernels like `gradients` at 32 columns and 4 warps (Triton issue 11366).
"""

import dataclasses

from ops_common._linear.blackwell import blackwell_tier
from ops_common._linear.step_configs import step_table
from ops_common._runtime.configs import Config, Table, Tier


def _scan(values: int, warps: int, stages: int, descriptors: bool = False) -> Config:
    return Config(values, 16, warps, stages, descriptors)


def _stream(columns: int, warps: int, stages: int, descriptors: bool = False) -> Config:
    return Config(16, columns, warps, stages, descriptors)


_SCANS = "scan", "rescan", "map", "reverse_scan", "reverse_map"

# float16 has the working type float32, which needs settings of its own and has no Gluon twins.
IN_FLOAT16 = {f"wy.{name}": "wy.float16_scan" for name in _SCANS}
IN_FLOAT16["wy.gradients"] = "wy.float16_gradients"


def _entry(scan: Config, gradients: Config, stream: Config, **others: Config) -> dict[str, Config]:
    entry = dict.fromkeys(_SCANS, scan)
    entry["float16_scan"] = _scan(scan.resident, 8, 1)
    entry["float16_gradients"] = _stream(gradients.streamed, 8, 1)
    entry |= dict.fromkeys(["prepare", "prepare_unnormed", "represent", "grad_represent"], stream)
    entry |= {"gradients": gradients, **others}
    return {f"wy.{name}": config for name, config in entry.items()}


def _limited(config: Config, registers: int) -> Config:
    return dataclasses.replace(config, registers=registers)


def _twinned(config: Config) -> Config:
    return dataclasses.replace(config, gluon=True)


# float32 products take three passes and their operands live in registers, so tiles are small.
# They have one stage, since Triton 3.8 doubles their pipelined buffers (its issue 11526).
_FLOAT32 = {
    (4, 128): _entry(_scan(16, 8, 1), _stream(16, 8, 1), _stream(16, 4, 1)),
    # With no limit given, ptxas falls back to 32 registers here and spills all the rest.
    (4, 256): _entry(
        _limited(_scan(16, 8, 1), 255), _limited(_stream(16, 8, 1), 255), _stream(16, 4, 1)
    ),
}

_HOPPER_CHUNKS = {
    # The inverse is bound by latency, and 128 registers let four programs share an SM.
    "prepare": _limited(_stream(64, 4, 3, True), 128),
    "represent": _stream(128, 4, 2),
    "grad_represent": _stream(64, 4, 3),
}

_HOPPER = {
    (2, 64): _entry(
        _scan(64, 4, 2, True),
        _stream(64, 4, 2, True),
        _stream(64, 4, 3, True),
        **_HOPPER_CHUNKS | {"represent": _stream(64, 4, 2)},
    ),
    (2, 128): _entry(
        _twinned(_scan(128, 8, 3, True)),
        _twinned(_stream(64, 4, 2, True)),
        _stream(64, 4, 3, True),
        map=_twinned(_scan(64, 4, 2, True)),
        reverse_map=_twinned(_scan(64, 4, 2, True)),
        **_HOPPER_CHUNKS | {"prepare": _twinned(_HOPPER_CHUNKS["prepare"])},
    ),
    (2, 256): _entry(
        _scan(64, 4, 2, True),
        _stream(32, 8, 3, True),
        _stream(64, 4, 3, True),
        float16_scan=_scan(32, 8, 1),
        **_HOPPER_CHUNKS,
    ),
}

_ROOMY = {
    (2, 128): _entry(_scan(64, 4, 2), _stream(32, 4, 2), _stream(64, 4, 2)),
    (2, 256): _entry(_scan(32, 4, 2), _stream(32, 8, 2), _stream(64, 4, 2)),
}

# `blackwell_tier` turns 4 warps into 2, and 8 into 16.
_BLACKWELL = {
    (2, size): _entry(_scan(32, 4, 2), _stream(32, 8, 2), _stream(32, 4, 2)) for size in (128, 256)
}

_TIGHT = {
    (2, 128): _entry(_scan(32, 4, 1), _stream(16, 4, 1), _stream(32, 4, 1)),
    (2, 256): _entry(_scan(32, 4, 1), _stream(16, 4, 1), _stream(32, 4, 1)),
}

# Both ways of loading get used, in tiles that keep the interpreter's work small.
_INTERPRETER = {
    (2, 256): _entry(_scan(64, 4, 1, True), _stream(64, 4, 1, True), _stream(64, 4, 1, True)),
    (4, 256): _entry(_scan(64, 4, 1), _stream(64, 4, 1), _stream(64, 4, 1)),
}

TABLE = Table(
    Tier(_INTERPRETER, archs=("interpreter",)),
    Tier(_HOPPER | _FLOAT32, archs=("sm_90",), shared_memory=232_448),
    blackwell_tier(_BLACKWELL | _FLOAT32),
    Tier(_ROOMY | _FLOAT32, shared_memory=160 * 1024),
    Tier(_TIGHT | _FLOAT32),
)

STEP_TABLE = step_table("wy")
