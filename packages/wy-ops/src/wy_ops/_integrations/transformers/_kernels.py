"""The short convolution's Triton backend. With W taps, and terms from other documents left out,

    zₜ = Σⱼ tapsⱼ xₜ₋₍W₋₁₋ⱼ₎      y = silu(z)      dz = dy silu′(z)
    dxₜ = Σⱼ tapsⱼ dzₜ₊₍W₋₁₋ⱼ₎      d_tapsⱼ = Σₜ dzₜ xₜ₋₍W₋₁₋ⱼ₎

Every tensor is dense, and the batch's rows are taken end to end. A program holds a tile of tokens
and channels, and loads it once for each tap.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops_common._kernels.launcher import launch
from ops_common._kernels.tile import Value
from ops_common._runtime.plans import opaque
from ops_common._runtime.sizes import cdiv

_FORWARD = {"ROWS": 16, "COLUMNS": 256, "num_warps": 4}
# Taller, because each tile writes its share of `d_taps`.
_BACKWARD = {"ROWS": 64, "COLUMNS": 64, "num_warps": 4}


@triton.jit
def _locate(channels: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Value:
    """This program's band of tokens, and its tile's tokens and channels."""
    across = tl.cdiv(channels, COLUMNS)
    band = tl.program_id(0) // across
    channel = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    return band, band * ROWS + tl.arange(0, ROWS)[:, None], channel[None, :]


@triton.jit
def _shifted(
    x: tl.tensor, documents: Value, token: tl.tensor, channel: tl.tensor, sizes: Value, shift: Value
) -> tl.tensor:
    """x at `token + shift`, or zero where that is in another row or document."""
    tokens, length, channels = sizes
    time = token % length + shift
    near = (token < tokens) & (time >= 0) & (time < length)
    if documents is not None:
        own = tl.load(documents + token, mask=near)
        near &= tl.load(documents + token + shift, mask=near) == own
    place = (token + shift).to(tl.int64) * channels + channel
    return tl.load(x + place, mask=near & (channel < channels), other=0).to(tl.float32)


@triton.jit
def _weighted(
    x: tl.tensor, taps: tl.tensor, tap: Value, channel: tl.tensor, channels: tl.tensor
) -> tl.tensor:
    # Loaded as a single row, the tap would be spread over the tile through shared memory.
    channel = tl.broadcast_to(channel, x.shape)
    weight = tl.load(taps + tap * channels + channel, mask=channel < channels, other=0)
    return x * weight.to(tl.float32)


@triton.jit(do_not_specialize=["tokens", "length"])
def _wy_convolve(
    y: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    documents: Value,
    tokens: tl.tensor,
    length: tl.tensor,
    channels: tl.tensor,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    DIRECTION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    _, token, channel = _locate(channels, ROWS, COLUMNS)
    sizes = tokens, length, channels
    z = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in tl.static_range(WIDTH):
        near = _shifted(x, documents, token, channel, sizes, DIRECTION * (WIDTH - 1 - tap))
        z += _weighted(near, taps, tap, channel, channels)
    if SILU:
        z *= tl.sigmoid(z)
    place = token.to(tl.int64) * channels + channel
    tl.store(y + place, z, mask=(token < tokens) & (channel < channels))


@triton.jit(do_not_specialize=["tokens", "length"])
def _wy_grad_taps(
    dz: tl.tensor,
    shares: tl.tensor,
    dy: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    documents: Value,
    tokens: tl.tensor,
    length: tl.tensor,
    channels: tl.tensor,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    band, token, channel = _locate(channels, ROWS, COLUMNS)
    sizes = tokens, length, channels
    grad = _shifted(dy, None, token, channel, sizes, 0)
    if SILU:
        z = tl.zeros([ROWS, COLUMNS], tl.float32)
        for tap in tl.static_range(WIDTH):
            near = _shifted(x, documents, token, channel, sizes, tap + 1 - WIDTH)
            z += _weighted(near, taps, tap, channel, channels)
        gate = tl.sigmoid(z)
        grad *= gate * (1 + z * (1 - gate))
        place = token.to(tl.int64) * channels + channel
        tl.store(dz + place, grad, mask=(token < tokens) & (channel < channels))
    for tap in tl.static_range(WIDTH):
        near = _shifted(x, documents, token, channel, sizes, tap + 1 - WIDTH)
        share = shares + (band.to(tl.int64) * WIDTH + tap) * channels + channel
        tl.store(share, tl.sum(grad * near, 0, keep_dims=True), mask=channel < channels)


def _launch(
    kernel: Any, tile: dict[str, int], taps: Tensor, *tensors: Any, **constants: Any
) -> None:
    """The first of `tensors` is `[B, T, C]`."""
    batch, length, channels = tensors[0].shape
    grid = (cdiv(batch * length, tile["ROWS"]) * cdiv(channels, tile["COLUMNS"]),)
    sizes = batch * length, length, channels
    launch(kernel, grid, *tensors, *sizes, WIDTH=taps.shape[0], **constants, **tile)


def forward(outputs: list[Tensor], problem: Any) -> None:
    (y,), (x, taps, documents, silu) = outputs, problem
    _launch(_wy_convolve, _FORWARD, taps, y, x, taps, documents, SILU=silu, DIRECTION=-1)


@opaque
def _sum_shares(shares: Tensor, d_taps: Tensor) -> None:
    d_taps.copy_(shares.sum(0))


def backward(outputs: list[Tensor], problem: Any, dy: Tensor) -> None:
    (dx, d_taps), (x, taps, documents, silu) = outputs, problem
    dz = dy.new_empty(dy.shape) if silu else dy
    bands = cdiv(x.shape[0] * x.shape[1], _BACKWARD["ROWS"])
    shares = x.new_empty(bands, *taps.shape, dtype=torch.float32)
    _launch(_wy_grad_taps, _BACKWARD, taps, dz, shares, dy, x, taps, documents, SILU=silu)
    _sum_shares(shares, d_taps)
    _launch(_wy_convolve, _FORWARD, taps, dx, dz, taps, documents, SILU=False, DIRECTION=1)
