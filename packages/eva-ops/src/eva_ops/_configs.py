"""Launch settings for the EVA kernels, as `Config(resident, streamed, warps, stages)`.

sm_90's 16-bit entries were timed on an H100. The others are chosen to fit the card's shared memory.
"""

import dataclasses

from ops_common._runtime.configs import Config, Table, Tier


def _entry(
    forward: Config,
    grad_q: Config,
    grad_kv: Config,
    grad_summaries: Config | None = None,
    descriptors: bool = False,
) -> dict[str, Config]:
    plain = dataclasses.replace(grad_kv, gluon=False)
    attention = {
        "eva.forward": forward,
        "eva.grad_q": grad_q,
        "eva.grad_kv": grad_kv,
        "eva.grad_summaries": grad_summaries or plain,
        # All four use this with dense masks, whose tiles need shared memory and registers too.
        "eva.dense_masks": plain,
    }
    return {
        **{name: dataclasses.replace(c, descriptors=descriptors) for name, c in attention.items()},
        # These two stream no tiles, and `eva.pool` counts its resident rows in chunks.
        "eva.pool": Config(16, 16, 4, 4 if descriptors else 2),
        "eva.grad_pool": dataclasses.replace(plain, stages=1),
    }


# float32 products take three passes and their operands live in registers, so tiles are small. It
# uses no descriptors: with them, Triton 3.6 made a 64×16 float32 kernel that hung an H100.
_FLOAT32 = {
    (4, 128): _entry(Config(32, 32, 4, 1), Config(16, 32, 4, 1), Config(16, 32, 8, 1)),
    (4, 256): _entry(Config(16, 16, 4, 1), Config(16, 16, 4, 1), Config(16, 16, 8, 1)),
}

_HOPPER = {
    (2, 64): _entry(
        Config(128, 64, 4, 3, gluon=True),
        Config(128, 64, 8, 3, registers=128),
        Config(64, 64, 4, 4, gluon=True),
        descriptors=True,
    ),
    (2, 128): _entry(
        Config(128, 128, 8, 3, gluon=True),
        Config(128, 64, 8, 3, gluon=True),
        Config(64, 64, 4, 2, gluon=True),
        Config(128, 64, 8, 3),
        descriptors=True,
    ),
    (2, 256): _entry(
        Config(128, 64, 8, 2), Config(64, 32, 4, 3), Config(64, 64, 8, 2), descriptors=True
    ),
}

_ROOMY = {
    (2, 128): _entry(Config(128, 64, 8, 2), Config(128, 32, 8, 2), Config(64, 32, 4, 2)),
    (2, 256): _entry(Config(64, 32, 4, 2), Config(32, 32, 4, 2), Config(32, 32, 4, 2)),
}

_TIGHT = {
    (2, 128): _entry(Config(64, 32, 4, 2), Config(64, 32, 4, 2), Config(64, 32, 4, 2)),
    (2, 256): _entry(Config(32, 32, 4, 1), Config(32, 16, 4, 1), Config(32, 16, 4, 1)),
}

# Triton 3.9 crashes for gfx942 when it pipelines the masks' tiles.
_TIGHT[2, 128]["eva.dense_masks"] = Config(64, 32, 4, 1)

# Both ways of loading get used, with tiles small enough for short tests to reach every loop.
_TALL, _SQUARE = Config(64, 32, 4, 1), Config(32, 32, 4, 1)
_INTERPRETER = {
    (2, 256): _entry(_TALL, _TALL, _TALL, descriptors=True),
    (4, 256): _entry(_SQUARE, _SQUARE, _SQUARE),
}

TABLE = Table(
    Tier(_INTERPRETER, archs=("interpreter",)),
    Tier(_HOPPER | _FLOAT32, archs=("sm_90",), shared_memory=232_448),
    Tier(_ROOMY | _FLOAT32, shared_memory=160 * 1024),
    Tier(_TIGHT | _FLOAT32),
)

# `eva.step` holds 16 pairs of a token and a query head, whatever `resident` says. `eva.tree` holds
# `resident` of them. With 64, two of its programs still share an H100's SM, and their products take
# less time than their loads.
_STEPS = {
    (2, 128): {"eva.step": Config(16, 64, 4, 2), "eva.tree": Config(64, 32, 4, 2)},
    (2, 256): {"eva.step": Config(16, 32, 4, 2), "eva.tree": Config(32, 32, 4, 2)},
    (4, 256): {"eva.step": Config(16, 16, 4, 1), "eva.tree": Config(16, 16, 4, 1)},
}
_ROOMY_STEPS = {(2, 128): _STEPS[2, 128] | {"eva.tree": Config(64, 64, 4, 3)}}

STEP_TABLE = Table(Tier(_STEPS | _ROOMY_STEPS, shared_memory=160 * 1024), Tier(_STEPS))
