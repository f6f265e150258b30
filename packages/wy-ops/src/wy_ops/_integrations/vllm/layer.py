"""vLLM's Qwen3.5 and Qwen3-Next layer, with our convolution and rule between its projections.

vLLM's `GDNAttentionMetadata` divides a step's tokens into drafts and the rest. The rest are the
decodes, of one token each, and then the prefills. Both caches keep vLLM's layout, since its prefix
cache copies them.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update
from vllm.platforms import current_platform
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from ops_common._linear.split import LARGEST_CHUNK
from ops_common._modules.conv import causal_conv1d
from wy_ops._integrations.vllm import releases
from wy_ops._integrations.vllm.warm_up import made_up_steps
from wy_ops._ops.chunk import chunk_gated_delta_rule
from wy_ops._ops.fused_recurrent import fused_recurrent_gated_delta_rule


def check_platform() -> None:
    """On the others, vLLM bypasses `_forward_core`, or repacks the convolution's weights."""
    if not current_platform.is_cuda():
        raise RuntimeError(
            f"WY_OPS_VLLM=1 needs vLLM's CUDA platform, got {current_platform.device_name}"
        )


def _checkpoint_rows(offsets: list[int], lengths: list[int], every: int) -> list[int]:
    """Where our checkpoints hold each sequence's state after `offsets` tokens, unless that is 0."""
    firsts = itertools.accumulate((length // every for length in lengths), initial=0)
    return [x and first + x // every - 1 for x, first in zip(offsets, firsts, strict=False)]


@PluggableLayer.register_oot(name=QwenGatedDeltaNetAttention.__name__)
class GatedDeltaNet(QwenGatedDeltaNetAttention, releases.Defaults):  # type: ignore[misc]
    # Otherwise the checkpoints' common interval could be as short as one chunk.
    requires_grid_checkpoint_alignment = True
    kv_cache: Any
    _prefill_kernels_warmed_up: bool

    def __init__(self, config: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        check_platform()
        super().__init__(config, vllm_config, *args, **kwargs)
        self.vllm_config = vllm_config
        lacking = {
            "use_replayssm": self.use_replayssm,
            "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        }
        for name, used in lacking.items():
            if used:
                raise ValueError(f"WY_OPS_VLLM=1 cannot be used with {name}, got both")

    def get_cache_checkpoint_alignment(self) -> int | None:
        return LARGEST_CHUNK if self.cache_config.enable_prefix_caching else None

    def _can_use_fused_gdn_mtp_decode(self, attn_metadata: Any) -> bool:
        """That kernel would bypass `_forward_core`."""
        return False

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        """All four have a row for each token. `b` and `a` are beta and g, before activation."""
        step = (get_forward_context().attn_metadata or {}).get(self.prefix)
        if step is None:
            self._warmup_prefill_kernels(mixed_qkv, 0)
            return
        *inputs, out = (x[: step.num_actual_tokens] for x in (mixed_qkv, a, b, core_attn_out))
        if step.spec_sequence_masks is None:
            self._others(step, inputs, out)
        elif not (step.num_prefills or step.num_decodes):
            self._drafts(step, inputs, out)
        else:
            for run, tokens in [
                (self._drafts, step.spec_token_indx),
                (self._others, step.non_spec_token_indx),
            ]:
                own = out.new_empty(len(tokens), *out.shape[1:])
                run(step, [x[tokens] for x in inputs], own)
                out[tokens] = own

    @property
    def _conv_weight(self) -> Tensor:
        """As a plain tensor, since vLLM's parameter class would take our ops' slow path."""
        return self.conv1d.weight.as_subclass(Tensor).squeeze(1)

    @property
    def _conv_pool(self) -> Tensor:
        """`[slots, D, W − 1 + drafts]`."""
        return self.kv_cache[0] if is_conv_state_dim_first() else self.kv_cache[0].mT

    def _rule(self, op: Callable[..., Any], rows: list[Tensor], **options: Any) -> Any:
        """`rows` are the convolved qkv, g and beta, as `[T, …]`."""
        qkv, g, beta = (x[None] for x in rows)
        key, value = self.key_dim // self.tp_size, self.value_dim // self.tp_size
        q, k, v = qkv.split([key, key, value], -1)
        return op(
            *(x.unflatten(-1, (-1, self.head_k_dim)) for x in (q, k)),
            *(v.unflatten(-1, (-1, self.head_v_dim)), g, beta),
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            use_beta_sigmoid_in_kernel=True,
            allow_neg_eigval=self.beta_scale == 2,
            state_v_first=True,
            pad_slot_id=NULL_BLOCK_ID,
            **options,
        )

    def _drafts(self, step: Any, inputs: list[Tensor], out: Tensor) -> None:
        """vLLM keeps all of a request's draft inputs in one slot, so its own convolution runs."""
        (qkv, g, beta), count = inputs, step.num_spec_decodes
        slots, accepted = step.spec_state_indices_tensor[:count], step.num_accepted_tokens[:count]
        cu_seqlens = step.spec_query_start_loc[: count + 1]
        qkv = causal_conv1d_update(
            *(qkv, self._conv_pool, self._conv_weight, self.conv1d.bias, self.activation),
            conv_state_indices=slots[:, 0],
            num_accepted_tokens=accepted,
            query_start_loc=cu_seqlens,
            max_query_len=slots.shape[1],
        )
        self._rule(
            fused_recurrent_gated_delta_rule,
            [qkv, g, beta],
            initial_state=self.kv_cache[1],
            cu_seqlens=cu_seqlens,
            state_indices=slots,
            num_accepted_tokens=accepted,
            out=out[None],
        )

    def _others(self, step: Any, inputs: list[Tensor], out: Tensor) -> None:
        # A CUDA graph's batch is padded. Its spare tokens lie past the last offset.
        (given, g, beta), cu_seqlens = inputs, step.non_spec_query_start_loc
        slots = step.non_spec_state_indices_tensor[: len(cu_seqlens) - 1]
        qkv, _ = causal_conv1d(
            *(given[None], self._conv_weight, self.conv1d.bias),
            initial_state=self._conv_pool[..., : self.conv_kernel_size - 1],
            activation=self.activation,
            cu_seqlens=cu_seqlens,
            state_indices=slots,
            has_initial_state=step.has_initial_state,
            pad_slot_id=NULL_BLOCK_ID,
        )
        rows = qkv[0], g, beta
        decodes = step.num_decodes if step.num_prefills else len(slots)
        split = step.num_decode_tokens if step.num_prefills else len(out)
        if step.num_decodes:
            self._rule(
                fused_recurrent_gated_delta_rule,
                [x[:split] for x in rows],
                initial_state=self.kv_cache[1],
                cu_seqlens=cu_seqlens[: decodes + 1],
                state_indices=slots[:decodes],
                out=out[None, :split],
            )
        if step.num_prefills:
            every = (wanted := releases.checkpoint(step)) and math.gcd(*wanted.offsets)
            _, _, *checkpoints = self._rule(
                chunk_gated_delta_rule,
                [x[split:] for x in rows],
                initial_state=self.kv_cache[1],
                cu_seqlens=step.prefill_query_start_loc,
                state_indices=step.prefill_state_indices,
                has_initial_state=step.prefill_has_initial_state,
                checkpoint_every=every or None,
                out=out[None, split:],
            )
            if every:
                self._cache_checkpoints(step, given, checkpoints[0], every)

    def _cache_checkpoints(self, step: Any, given: Tensor, states: Tensor, every: int) -> None:
        """Copy the states that the scheduler asked for to their slots. Decodes have none."""
        wanted = step.checkpoint
        rows = _checkpoint_rows(wanted.offsets, wanted.query_lens, every)
        releases.Exporter(self.conv_kernel_size - 1).export(
            wanted,
            raw_qkv=given,
            conv_state=self._conv_pool,
            cu_seqlens=step.non_spec_query_start_loc,
            recurrent_checkpoint=states,
            recurrent_state=self.kv_cache[1],
            recurrent_rows=async_tensor_h2d(rows, device=given.device, dtype=torch.int32),
        )

    def _warmup_prefill_kernels(self, qkv: Tensor, v_dim: int) -> None:
        """vLLM sizes its cache by a first step that has no metadata and the most tokens.

        Running prefills then compiles their kernels, and counts their scratch memory.
        """
        if self._prefill_kernels_warmed_up:
            return
        self._prefill_kernels_warmed_up = True
        gates = qkv.new_zeros(len(qkv), self.num_v_heads // self.tp_size)
        out = qkv.new_empty(*gates.shape, self.head_v_dim)
        config, caches = self.vllm_config, getattr(self, "kv_cache", ())
        every = releases.checkpoint_grid(config) if self._exports_checkpoints else 0
        layouts = zip(self.get_state_shape(), self.get_state_dtype(), strict=True)
        self.kv_cache = [qkv.new_zeros(1, *shape, dtype=dtype) for shape, dtype in layouts]
        for step in made_up_steps(qkv, config.scheduler_config.max_num_seqs, every):
            self._others(step, [qkv, gates, gates], out)
        self.kv_cache = caches
