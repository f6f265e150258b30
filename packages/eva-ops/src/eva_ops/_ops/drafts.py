"""The operators behind `eva_decode(parents=…)` and `EvaCache.accept`.

On the CPU a bad parent or path raises. On a GPU the host does not wait to find out: the backend
leaves that row as it was, and serves the others.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from eva_ops._problems import UNUSED, Decoding, Drafts, Tree
from eva_ops._torch.drafts import bad_parents, bad_steps
from ops_common._runtime.aliasing import mark_updated
from ops_common._runtime.backends import either_backend, load_backend
from ops_common._runtime.custom_op import define_update, dense_like
from ops_common._runtime.dispatch import is_plain
from ops_common._runtime.plans import opaque

NO_GRADIENT = "eva_decode has no gradients; train with eva_attention"

_SETTINGS = "float scale, SymInt window, SymInt chunk, SymInt max_len"
_DRAFTS = [f"draft_{name}" for name in Drafts._fields]


def capturing(x: Tensor) -> bool:
    """Whether work on `x` now goes into a CUDA graph."""
    compiling = torch.compiler.is_compiling()
    return x.is_cuda and not compiling and torch.cuda.is_current_stream_capturing()


@opaque
def hold_if_recorded(scored: Tensor) -> None:
    """Once a CUDA graph or a trace has the drafts, they must not move.

    The mark is on their last tensor, since a capture of a compiled function reaches only the
    operators, and not the cache.
    """
    if capturing(scored) or (not is_plain(()) and get_proxy_mode() is not None):
        vars(scored)["held_by_graph"] = True


def is_held(scored: Tensor) -> bool:
    return hasattr(scored, "held_by_graph")


@opaque
def _refuse_bad_parents(tree: Tree) -> None:
    if found := bad_parents(tree).nonzero().tolist():
        row, node = found[0]
        raise ValueError(
            "parents must give each node -1 or an earlier node that is not masked, "
            f"got {int(tree.parents[row, node])} for node {node} of row {row}"
        )


def allocate_out(backend: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return dense_like(q, v.shape[3])


def score(backend: str, *fields: Any) -> Tensor:
    """The fields are those of `eva_decode`'s operator, the parents, and the `Drafts`."""
    q, k, v, mu, phi, mask, keys, values, positions, scale, window, chunk, max_len = fields[:13]
    module, out = load_backend("eva_ops", backend, q, "drafts"), allocate_out(backend, q, k, v)
    real = None if mask is None else mask.new_empty(mask.shape, dtype=torch.bool).copy_(mask)
    tree, drafts = Tree(fields[13], real), Drafts(*fields[14:])
    hold_if_recorded(drafts.scored)
    if out.is_cpu:
        _refuse_bad_parents(tree)
    if 0 in out.shape:
        drafts.scored.zero_()
    else:
        cache = keys, values, positions, scale, window, chunk, max_len
        module.score(out, Decoding(q, k, v, mu, phi, None, None, *cache), tree, drafts)
    return out


score_operator = define_update(
    "eva_score_tree",
    "str backend, Tensor q, Tensor k, Tensor v, Tensor mu, Tensor phi, Tensor? mask, "
    f"Tensor keys, Tensor values, Tensor positions, {_SETTINGS}, Tensor parents, "
    + ", ".join(f"Tensor({alias}!) {name}" for alias, name in zip("abcdef", _DRAFTS, strict=True)),
    either_backend(score),
    allocate_out,
    NO_GRADIENT,
)


@opaque
def _refuse_bad_paths(nodes: Tensor, positions: Tensor, drafts: Drafts) -> None:
    if not (found := bad_steps(nodes, positions, drafts).nonzero().tolist()):
        return
    row, step = found[0]
    (scored_at, size), node = drafts.scored[row].tolist(), int(nodes[row, step])
    if scored_at != positions[row]:
        rule = "-1 in a row that has changed since its tree was scored"
    elif 0 <= node < size and drafts.parents[row, node] == UNUSED:
        rule = "neither masked nor deeper than the cache's room"
    else:
        rule = f"a path among the {size} scored nodes, from a root down and padded with -1"
    raise ValueError(f"nodes must be {rule}, got {nodes[row].tolist()} in row {row}")


def _allocate_counts(backend: str, nodes: Tensor, *rest: Any) -> Tensor:
    return nodes.new_empty(nodes.shape[0], dtype=torch.int32)


@either_backend
def _accept(backend: str, nodes: Tensor, *fields: Any) -> Tensor:
    """The fields are a `Decoding`'s from the cache's keys on, and the `Drafts`."""
    module, drafts = load_backend("eva_ops", backend, nodes, "drafts"), Drafts(*fields[7:])
    p = Decoding(None, drafts.k, drafts.v, drafts.mu, drafts.phi, None, None, *fields[:7])
    counts = _allocate_counts(backend, nodes)
    if 0 in nodes.shape or p.k.shape[1] == 0:
        return counts.zero_()
    if nodes.is_cpu:
        _refuse_bad_paths(nodes, p.positions, drafts)
    hold_if_recorded(drafts.scored)
    mark_updated(p.positions)
    module.accept(counts, p, nodes, drafts)
    return counts


_accept_operator = define_update(
    "eva_accept",
    "str backend, Tensor nodes, Tensor(a!) keys, Tensor(b!) values, Tensor(c!) positions, "
    + ", ".join([_SETTINGS, *(f"Tensor {name}" for name in _DRAFTS)]),
    _accept,
    _allocate_counts,
    NO_GRADIENT,
)


def accept(*args: Any) -> Tensor:
    """Returns the tokens that each row has taken."""
    return _accept(*args) if is_plain(args) else _accept_operator(*args)
