"""Launch settings for `fused_recurrent`. `resident` is the values of a state that a program holds.

The kernel is bound by memory bandwidth and needs little shared memory, so every card gets the
settings that were timed on an H100, at key sizes 64 and 128. On chip, a state is always float32.
"""

from ops_common._runtime.configs import Config, Table, Tier

# By key size: for states stored as [K, V], and as [V, K].
_GPU = {
    64: (Config(64, 16, 4, 1), Config(64, 16, 4, 1)),
    128: (Config(64, 16, 4, 1), Config(16, 16, 1, 1)),
    256: (Config(32, 16, 4, 1), Config(16, 16, 1, 1)),
}
_INTERPRETER = {256: (Config(64, 16, 4, 1), Config(32, 16, 4, 1))}


def step_table(prefix: str) -> Table:
    names = f"{prefix}.step", f"{prefix}.step_v_first"
    interpreter, gpu = (
        {(4, size): dict(zip(names, pair, strict=True)) for size, pair in entries.items()}
        for entries in (_INTERPRETER, _GPU)
    )
    return Table(Tier(interpreter, archs=("interpreter",)), Tier(gpu))
