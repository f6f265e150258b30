"""What a package tells the patch about its delta rule."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

Op = Callable[..., tuple[Tensor, Tensor | None]]

# The keywords that change either rule's result, and so are the op's to obey or refuse.
OPTIONS = (
    "g",
    "beta",
    "scale",
    "initial_state",
    "output_final_state",
    "use_qk_l2norm_in_kernel",
    "state_v_first",
    "transpose_state_layout",
    "use_gate_in_kernel",
    "A_log",
    "dt_bias",
    "use_beta_sigmoid_in_kernel",
    "allow_neg_eigval",
)


@dataclasses.dataclass(kw_only=True)
class Rule:
    tested: tuple[str, ...]
    """Folders of `transformers.models`."""
    functions: tuple[str, str]
    """Their names for the chunked and the recurrent op."""
    layer_names: tuple[str, ...]
    """How the name of a family's linear layer ends."""
    chunked: Op
    recurrent: Op
    options: tuple[str, ...] = OPTIONS
    layer_forward: Callable[..., Any] | None = None
    """`(backend, norm_class, layer, stock, call)`, to run in place of the layer's `forward`."""
