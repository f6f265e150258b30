"""Keeping a NaN or an infinity inside its own document.

This backend's blocks span documents, and a masked weight of 0 times NaN is NaN. So in a packed row
such values are computed as 0, and the documents that held them get NaN results.
"""

import torch
from torch import Tensor

from eva_ops._problems import Aggregation


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0.0, 0.0, 0.0)


class NanIsolation:
    def __init__(self, a: Aggregation) -> None:
        self._bounds, self._kv_heads = a.doc_bounds, a.k.shape[1]
        self._spoilt: list[Tensor] = []
        self.clean_problem = a
        if a.doc_bounds is not None:
            q, k, v = map(self.admit, (a.q, a.k, a.v))
            pooled_k, pooled_v = _finite(a.pooled_k), _finite(a.pooled_v)
            self.clean_problem = a._replace(q=q, k=k, v=v, pooled_k=pooled_k, pooled_v=pooled_v)
            if a.earlier:
                # The first document's summaries from other ranks count as its first token.
                finite = (a.pooled_k.isfinite().all(3) & a.pooled_v.isfinite().all(3))[
                    ..., : a.earlier
                ]
                seen = (
                    torch.arange(-a.earlier, 0, device=q.device)
                    >= a.doc_bounds[:, :1, :1] // a.chunk
                )
                self._spoilt[0][..., 0] |= (seen & ~finite).any(2)

    def admit(self, x: Tensor) -> Tensor:
        """`x` made finite. The tokens that were not are noted."""
        if self._bounds is None:
            return x
        spoilt = ~x.isfinite().all(3)
        self._spoilt.append(spoilt.unflatten(1, (self._kv_heads, -1)).any(2))
        return _finite(x)

    def mark(self, x: Tensor) -> Tensor:
        """`x` with NaN in the documents that hold a noted token, for that key head."""
        if self._bounds is None:
            return x
        spoilt = torch.stack(self._spoilt).any(0)
        before = torch.nn.functional.pad(spoilt.cumsum(2), (1, 0))
        start, stop, origin = self._bounds.long()[:, None].expand(*spoilt.shape, 3).unbind(3)
        start, stop = start.clamp(min=0), stop.clamp(max=x.shape[2])
        hit = (before.gather(2, stop) > before.gather(2, start)) & (origin >= 0)
        hit = hit.repeat_interleave(x.shape[1] // self._kv_heads, dim=1)
        return x.masked_fill(hit[..., None], torch.nan)
