"""Draft trees: `eva_decode`'s three stages in two calls.

Scoring a tree keeps its nodes and attends. Accepting a path summarises and appends, as a masked
call does, with the path as the `order` of the kept nodes.
"""

from torch import Tensor

from eva_ops._kernels.decode import aligned_tokens, gather_and_summarise
from eva_ops._kernels.decode.append import append
from eva_ops._kernels.drafts.keep import keep_drafts
from eva_ops._kernels.drafts.path import check_path
from eva_ops._kernels.drafts.tree import attend_tree
from eva_ops._problems import Decoding, Drafts, Tree
from ops_common._kernels.operands import staged


def score(out: Tensor, given: Decoding, tree: Tree, drafts: Drafts) -> None:
    p = aligned_tokens(given)
    ancestors = keep_drafts(p, tree, drafts)
    with staged(out) as (buffer,):
        attend_tree(p, ancestors, drafts, buffer)


def accept(counts: Tensor, p: Decoding, nodes: Tensor, drafts: Drafts) -> None:
    order = check_path(nodes, p.positions, drafts, counts)
    append(*gather_and_summarise(p._replace(counts=counts, order=order)))
