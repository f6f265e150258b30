"""Time the decode ops on this GPU, with their errors against float64."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from triton.testing import do_bench, do_bench_cudagraph

import opregistry
from eva_ops import EvaCache, eva_attention, eva_decode
from ops_common.testing._accuracy import relative_error
from ops_common.testing._examples import is_float
from tests.benchmarks import dplr, kda, measure, wy

Line = tuple[str, str, float, float | None, float]
"""The op, the case, its microseconds, the bytes that it must move, and its error."""

RULES: dict[str, tuple[Callable[[int], Any], dict[str, Any]]] = {
    "fused_recurrent_gated_delta_rule": (
        lambda batch: wy.Row(batch, 1, 16, 32, 128),
        {"use_qk_l2norm_in_kernel": True},
    ),
    "fused_recurrent_rwkv7": (lambda batch: dplr.Row(batch, 1, 64), {}),
    "fused_recurrent_kda": (lambda batch: kda.Row(batch, 1), kda.ROWS["K2"].options),
}


def graph_us(step: Callable[[], Any]) -> float:
    return 1e3 * do_bench_cudagraph(step, return_mode="median")


def rule_call(name: str, batch: int) -> dict[str, Any]:
    make_row, options = RULES[name]
    inputs = {n: x.detach() for n, x in make_row(batch).make_inputs("cuda")[0].items()}
    heads, size = inputs["v"].shape[2:]
    state = torch.randn(batch, heads, size, size, device="cuda")
    return inputs | options | {"initial_state": state, "output_final_state": True}


def rule_error(name: str, call: dict[str, Any]) -> float:
    """The worse of the output's and the state's."""
    function = opregistry.get(name)
    wide = call | {n: x.double() for n, x in call.items() if is_float(x)}
    expected = function(**wide, backend="torch")
    return measure.worst(map(relative_error, function(**call), expected))


def rule_lines(name: str) -> Iterator[Line]:
    timers = (1, measure.eager_us, "eager"), (1, graph_us, "graph"), (256, graph_us, "graph")
    for batch, timer, how in timers:
        plain = rule_call(name, batch)
        pooled = plain | {"state_indices": torch.randperm(batch, device="cuda")}
        cases = {"": plain, ", pool": pooled, ", pool of [V, K]": pooled | {"state_v_first": True}}
        for case, call in cases.items():
            error = rule_error(name, call)
            us = timer(functools.partial(opregistry.get(name), **call))
            size = 2 * call["initial_state"].nbytes if batch > 1 else None
            yield name, f"batch {batch}, {how}{case}", us, size, error


class Eva:
    """EvaByte's attention. Every row holds the same tokens, in memory of its own."""

    def __init__(self, batch: int, length: int, heads: int = 32, kv_heads: int = 32) -> None:
        torch.manual_seed(0)
        self.batch, self.group = batch, heads // kv_heads
        self.tokens = [
            torch.randn(1, length, n, 128, dtype=torch.bfloat16, device="cuda").transpose(1, 2)
            for n in (heads, kv_heads, kv_heads)
        ]
        self.parameters = list(torch.randn(2, kv_heads, 128, device="cuda") * 128**-0.5)
        self.sizes: dict[str, Any] = {"window_size": 2048, "chunk_size": 16}
        self.cache = EvaCache(
            batch, kv_heads, 128, window_size=2048, chunk_size=16, max_len=2**16,
            dtype=torch.bfloat16, device="cuda",
        )  # fmt: skip

    def step(self, start: int, stop: int, **options: Any) -> Callable[[], Tensor]:
        q, k, v = (x[:, :, start:stop].expand(self.batch, -1, -1, -1) for x in self.tokens)
        mu, phi = self.parameters
        return functools.partial(eva_decode, q, k, v, mu, phi, self.cache, **options)

    def fill(self, stop: int) -> None:
        self.cache.reset()
        for start in range(0, stop, 4096):
            self.step(start, min(start + 4096, stop))()

    def error(self, out: Tensor, start: int, stop: int) -> float:
        """Of the last row's first key head, for a sequence that runs from `start` to `stop`."""
        q, k, v = (
            x[:, :n, start:stop] for x, n in zip(self.tokens, (self.group, 1, 1), strict=True)
        )
        wide = [x.double() for x in (q, k, v, *(x[:1] for x in self.parameters))]
        expected = eva_attention(*wide, **self.sizes, backend="torch")
        return relative_error(out[-1:, : self.group], expected[:, :, -out.shape[2] :])


def cache_bytes(batch: int, kv_heads: int, position: int) -> int:
    """The keys and values that a step reads."""
    rows = position // 2048 * 128 + position % 2048
    return batch * kv_heads * rows * 2 * 128 * 2


def eva_step_line(batch: int, kv_heads: int = 32, position: int = 32000) -> Line:
    """Graphs of 16 steps, which complete one chunk, at positions centred on `position`."""
    x, steps, rounds = Eva(batch, position, kv_heads=kv_heads), 16, 9
    first = position - steps * rounds // 2
    x.fill(first - 1)
    error = x.error((step := x.step(first - 1, first))(), 0, first)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(steps):
            step()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    us = statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1e3 / steps
    case = f"batch {batch}, {kv_heads} key heads, position {position:,}, graph"
    return "eva_decode", case, us, cache_bytes(batch, kv_heads, position), error


def eva_tree_line(batch: int, nodes: int, step_us: float, position: int = 32000) -> Line:
    """Scoring a tree in a graph. Its first four nodes are a chain, whose error is measured."""
    x = Eva(batch, position + nodes)
    x.fill(position)
    parents = torch.tensor([t - 1 if t < 4 else (t - 1) // 2 for t in range(nodes)], device="cuda")
    score = x.step(position, position + nodes, parents=parents.expand(batch, -1))
    error, us = x.error(score()[:, :, :4], 0, position + 4), graph_us(score)
    case = f"batch {batch}, tree of {nodes}, position {position:,}, graph: {us / step_us:.2f} steps"
    return "eva_decode", case, us, cache_bytes(batch, 32, position), error


def eva_lines() -> Iterator[Line]:
    for batch in 32, 1:
        yield (line := eva_step_line(batch))
        yield from (eva_tree_line(batch, nodes, line[2]) for nodes in (16, 64))
    yield eva_step_line(32, kv_heads=8)
    x = Eva(1, length := 32768)
    x.fill(100)
    error = x.error((step := x.step(100, 101))(), 0, 101)
    yield "eva_decode", "batch 1, eager", measure.eager_us(step), None, error

    def prompt(skipped: int) -> Tensor:
        x.cache.reset()
        return x.step(0, length, attention_mask=mask if skipped else None)()[:, :, skipped:]

    mask = torch.arange(length, device="cuda")[None] > 0
    for name, case, run, skipped in (
        (
            "eva_attention",
            "",
            functools.partial(eva_attention, *x.tokens, *x.parameters, **x.sizes),
            0,
        ),
        ("eva_decode", "", functools.partial(prompt, 0), 0),
        ("eva_decode", ", left-padded", functools.partial(prompt, 1), 1),
    ):
        error = x.error(run(), skipped, length)
        time.sleep(0.5)
        us = 1e3 * do_bench(run, return_mode="median")
        yield name, f"prompt of {length:,}{case}", us, None, error


def main() -> None:
    parser = argparse.ArgumentParser("python -m tests.benchmarks.decode", description=__doc__)
    parser.parse_args()
    measure.require_gpu(parser)
    bandwidth = measure.ceilings()["bytes_per_ms"] / 1e3
    print(f"{torch.cuda.get_device_name()}, copying at {bandwidth / 1e6:.2f} TB/s\n")
    print("| op | case | µs | of copy bandwidth | error |\n" + "| --- " * 5 + "|")
    with torch.no_grad():
        for lines in (*map(rule_lines, RULES), eva_lines()):
            for name, case, us, size, error in lines:
                share = "" if size is None else f"{size / us / bandwidth:.0%}"
                print(f"| `{name}` | {case} | {us:,.1f} | {share} | {error:.1e} |", flush=True)


if __name__ == "__main__":
    main()
