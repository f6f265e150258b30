"""The plan cache: an op's host code runs once for each kind of call, and not for each length.

Choosing settings, building operands and Triton's dispatch take far longer than a short call's
kernels. So a `planned` function is traced once with symbolic sizes, strides and addresses. The
result is a *plan*: generated Python that does the integer arithmetic, allocates, encodes the TMA
descriptors and calls the compiled kernels, and nothing else.

| module    | holds                                                              |
| `symbols` | numbers that record their arithmetic, and the branches they decide |
| `tensors` | tensors whose sizes, strides and address are such numbers          |
| `trace`   | what one traced call did, as lines of Python                       |
| `cache`   | the key, and joining a key's traces into one function              |

A planned function may allocate, take views, `launch` kernels and call `opaque` functions. What it
does must follow from its arguments: it reads no tensor's values and no mutable global.
"""

from ops_common._runtime.plans.cache import planned, plans
from ops_common._runtime.plans.tensors import is_tensor
from ops_common._runtime.plans.trace import opaque

__all__ = ["is_tensor", "opaque", "planned", "plans"]
