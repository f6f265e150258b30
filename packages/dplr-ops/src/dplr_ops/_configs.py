"""Launch settings for the kernels, as `Config(resident, streamed, warps, stages)`.

The key size picks the entry. `resident` is the value channels that a program holds, and `streamed`
the key channels that it takes at a time. With one stage, descriptors serve only the stores, since
their loads pay only in a pipelined loop.

sm_90's 16-bit entries were tuned on an H100, in bfloat16 at sizes 64 and 128. The others only fit
shared memory.
"""

from ops_common._linear.blackwell import blackwell_tier
from ops_common._linear.step_configs import step_table
from ops_common._runtime.configs import Config, Table, Tier


def _entry(scan: Config, prepare: Config, gradients: Config, **others: Config) -> dict[str, Config]:
    entry = dict.fromkeys(["scan", "fused_scan", "wide_decay_scan", "float16_scan"], scan)
    entry |= dict.fromkeys(["invert", "prepare", "levels"], prepare)
    entry |= dict.fromkeys(["gradients", "float16_gradients", "hard_gradients"], gradients)
    return {f"dplr.{name}": config for name, config in (entry | others).items()}


# float32 products take three passes and their operands live in registers, so tiles are small.
# With no limit given, ptxas may fall back to 32 registers and spill all the rest.
_FLOAT32 = {
    (4, size): _entry(
        Config(16, 16, 8, 1, registers=255), Config(16, 16, 4, 1), Config(16, 16, 4, 1)
    )
    for size in (128, 256)
}

_HOPPER = {
    (2, 64): _entry(
        Config(64, 16, 4, 2, True),
        Config(16, 64, 4, 1),
        Config(128, 64, 4, 1, True, gluon=True),
        # The inverse is bound by latency, and 128 registers let four programs share an SM.
        invert=Config(16, 64, 4, 1, True, registers=128, gluon=True),
        levels=Config(16, 64, 4, 1, gluon=True),
        fused_scan=Config(64, 16, 4, 2, True, gluon=True),
        hard_gradients=Config(128, 32, 4, 1, gluon=True),
        float16_scan=Config(64, 16, 4, 1),
        float16_gradients=Config(64, 64, 4, 1, gluon=True),
    ),
    (2, 128): _entry(
        Config(128, 16, 8, 2, True, gluon=True),
        Config(16, 32, 4, 3, True),
        Config(128, 128, 8, 1, True, gluon=True),
        invert=Config(16, 32, 4, 3, True, gluon=True),
        # A float32 decay leaves no room for a second stage.
        wide_decay_scan=Config(128, 16, 8, 1, True),
        levels=Config(16, 64, 4, 1),
        float16_scan=Config(128, 16, 8, 1),
        float16_gradients=Config(64, 64, 4, 1, gluon=True),
        hard_gradients=Config(128, 32, 4, 1),
    ),
    (2, 256): _entry(Config(32, 16, 8, 1), Config(16, 32, 4, 1), Config(64, 32, 4, 1)),
}

_ROOMY = {
    (2, 64): _entry(Config(64, 16, 4, 1), Config(16, 64, 4, 1), Config(64, 32, 4, 1)),
    (2, 256): _entry(Config(32, 16, 8, 1), Config(16, 32, 4, 1), Config(64, 32, 4, 1)),
}

# `blackwell_tier` turns 4 warps into 2, and 8 into 16.
_BLACKWELL = {
    (2, size): _entry(Config(32, 16, 8, 1), Config(16, 32, 8, 1), Config(64, 32, 8, 1))
    for size in (64, 128, 256)
}

_TIGHT = {
    (2, 64): _entry(Config(32, 16, 4, 1), Config(16, 32, 4, 1), Config(32, 16, 4, 1)),
    (2, 256): _entry(Config(16, 16, 8, 1), Config(16, 32, 4, 1), Config(32, 16, 4, 1)),
}

# Both ways of loading get used, in tiles that keep the interpreter's work small.
_INTERPRETER = {
    (2, 256): _entry(
        Config(64, 16, 4, 2, True), Config(16, 64, 4, 2, True), Config(128, 64, 4, 2, True)
    ),
    (4, 256): _entry(Config(64, 16, 4, 1), Config(16, 64, 4, 1), Config(128, 64, 4, 1)),
}

TABLE = Table(
    Tier(_INTERPRETER, archs=("interpreter",)),
    Tier(_HOPPER | _FLOAT32, archs=("sm_90",), shared_memory=232_448),
    blackwell_tier(_BLACKWELL | _FLOAT32),
    Tier(_ROOMY | _FLOAT32, shared_memory=160 * 1024),
    Tier(_TIGHT | _FLOAT32),
)

STEP_TABLE = step_table("dplr")


def _kda(scan: Config, prepare: Config, gradients: Config, **others: Config) -> dict[str, Config]:
    entry = dict.fromkeys(["scan", "rescan", "map", "reverse_scan", "reverse_map"], scan)
    entry |= {"widened_scan": Config(scan.resident, 16, 8, 1), "prepare": prepare}
    return {f"kda.{name}": x for name, x in (entry | {"gradients": gradients} | others).items()}


_SMALL = Config(16, 16, 4, 1, registers=255)
_KDA_FLOAT32 = {
    (4, size): _kda(Config(16, 16, 8, 1, registers=255), _SMALL, _SMALL) for size in (128, 256)
}

_SQUARE, _TWINNED = Config(64, 64, 4, 1), Config(64, 64, 4, 1, gluon=True)
_KDA_HOPPER = {
    (2, 64): _kda(Config(64, 16, 8, 1), _SQUARE, _SQUARE),
    (2, 128): _kda(
        Config(128, 16, 8, 2, True, gluon=True),
        _TWINNED,
        _TWINNED,
        widened_scan=Config(64, 16, 8, 1),
    ),
    (2, 256): _kda(Config(32, 16, 8, 1), Config(32, 32, 4, 1), Config(32, 32, 4, 1)),
}
_KDA_OTHERS = {
    (2, size): _kda(Config(32, 16, 4, 1), Config(32, 32, 4, 1), Config(32, 32, 4, 1))
    for size in (128, 256)
}
_KDA_INTERPRETER = {
    (2, 256): _kda(Config(64, 16, 4, 1, True), _SQUARE, _SQUARE),
    (4, 256): _kda(Config(64, 16, 4, 1), _SQUARE, _SQUARE),
}

KDA_TABLE = Table(
    Tier(_KDA_INTERPRETER, archs=("interpreter",)),
    Tier(_KDA_HOPPER | _KDA_FLOAT32, archs=("sm_90",), shared_memory=232_448),
    blackwell_tier(_KDA_OTHERS | _KDA_FLOAT32),
    Tier(_KDA_OTHERS | _KDA_FLOAT32),
)

KDA_STEP_TABLE = step_table("kda")
