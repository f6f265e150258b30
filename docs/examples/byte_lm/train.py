"""Train a small byte-level language model, plot its loss, and continue a prompt with it."""

import argparse
import math
import os
import statistics
import sys
from pathlib import Path

import shards
import torch
import torch.distributed as dist

# The optimizer would import this once the process group exists. Its default arguments would then
# keep the group's threads running until Python exits, which can abort the process.
import torch.distributed.nn
from corpus import Corpus, standard_library
from generate import generate, printable
from matplotlib.figure import Figure
from model import ByteModel, Settings
from torch.nn.functional import cross_entropy
from tqdm import tqdm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MIXERS = {"eva": "EVA", "gated-delta": "Gated delta rule", "kda": "KDA", "rwkv7": "RWKV-7"}
LONGEST_SAMPLE = 1_000_000
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def autocast() -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda")


def train(corpus: Corpus, args: argparse.Namespace, backend: str) -> tuple[ByteModel, list[float]]:
    """The model, and each step's loss, in bits per byte."""
    torch.manual_seed(args.seed)
    settings = Settings(
        args.width, args.heads, args.layers, args.window, args.chunk, backend, args.mixer
    )
    model = ByteModel(settings).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1 - step / args.steps)
    )
    losses = []
    for _ in (progress := tqdm(range(args.steps), desc=backend, unit="step", disable=RANK > 0)):
        context = args.context
        if args.min_context:
            context = int(torch.randint(args.min_context, args.context + 1, ()))
        tokens, doc_ids, targets = (x.to(DEVICE) for x in corpus.sample(args.batch, context))
        layout = shards.eva_layout(context, args.window) if args.mixer == "eva" else "contiguous"
        if args.mixer != "eva":
            # `cu_seqlens` go with one row, so that row is what the processes share.
            doc_ids = doc_ids + corpus.documents * torch.arange(args.batch, device=DEVICE)[:, None]
            tokens, doc_ids, targets = (x.reshape(1, -1) for x in (tokens, doc_ids, targets))
        with autocast():
            logits = model(shards.own(tokens, layout), doc_ids, layout).flatten(0, 1)
            loss = cross_entropy(logits, shards.own(targets, layout).flatten(), reduction="sum")
            loss = loss / (targets >= 0).sum()
        optimizer.zero_grad()
        loss.backward()
        for parameter in model.parameters():
            if parameter.grad is not None:
                shards.total(parameter.grad)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(shards.total(loss.detach()).item() / math.log(2))
        progress.set_postfix_str(f"{losses[-1]:.2f} bits/byte", refresh=False)
    return model, losses


def plot(curves: dict[str, list[float]], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="tight")
    axes = figure.add_subplot(title=title, xlabel="step", ylabel="training loss (bits per byte)")
    for i, (backend, losses) in enumerate(curves.items()):
        axes.plot(losses, "--" if i else "-", linewidth=1, label=f"backend={backend}")
    axes.legend()
    figure.savefig(path, dpi=120)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="text to learn (default: Python's standard library)")
    for name, default, meaning in (
        ("steps", 400, "optimizer steps"),
        ("batch", 4, "rows in a step"),
        ("context", 512, "bytes in a row"),
        ("window", 128, "bytes that EVA attends to exactly"),
        ("chunk", 16, "bytes in an EVA summary"),
        ("width", 128, "the model's width"),
        ("heads", 4, "the mixer's heads"),
        ("layers", 2, "blocks"),
    ):
        add(f"--{name}", type=positive, default=default, help=f"{meaning} (default: {default})")
    add("--min-context", type=positive, help="draw each step's context from here to --context")
    add("--mixer", choices=MIXERS, default="eva", help="what mixes the bytes (default: eva)")
    add("--learning-rate", type=float, default=4e-3, help="at its peak (default: %(default)s)")
    add("--seed", type=int, default=0)
    add(
        "--backend",
        action="append",
        choices=["auto", "triton", "torch"],
        help="give it twice to compare two backends from the same seed (default: auto)",
    )
    add(
        "--collectives",
        default="cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo",
        help="torch.distributed's backend under torchrun (default: %(default)s)",
    )
    add("--plot", type=Path, default=Path("loss.png"), help="a .png to write (default: loss.png)")
    add("--prompt", type=os.fsencode, default="def ", help="text to continue (default: 'def ')")
    add("--generate", type=int, default=200, help="bytes to add to it, or 0 (default: 200)")
    add("--temperature", type=float, default=0.8, help="0 is greedy (default: 0.8)")
    return parser


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    if args.width % (2 * args.heads):
        parser.error(f"--width must be a multiple of twice --heads {args.heads}, got {args.width}")
    if args.plot.suffix != ".png" or not args.plot.parent.is_dir():
        parser.error(f"--plot must be a .png file in an existing folder, got {args.plot}")
    if not args.prompt:
        parser.error("--prompt must have at least one byte")
    if not 0 <= args.generate <= LONGEST_SAMPLE:
        parser.error(f"--generate must be from 0 to {LONGEST_SAMPLE:,}, got {args.generate}")
    if not 0 <= args.temperature < math.inf:
        parser.error(f"--temperature must be finite and at least 0, got {args.temperature}")
    if RANKS > 1 and args.context % RANKS:
        parser.error(f"--context must make {RANKS} equal shards, got {args.context}")
    if args.min_context and (args.min_context > args.context or RANKS > 1):
        parser.error(
            f"--min-context must be at most --context {args.context}, in one process, "
            f"got {args.min_context} in {RANKS}"
        )
    if dist.is_torchelastic_launched():
        if DEVICE == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        dist.init_process_group(args.collectives)
    try:
        corpus = Corpus(args.files or standard_library())
        if len(corpus.bytes) <= args.context:
            parser.error(f"--context {args.context} needs more text than {len(corpus.bytes)} bytes")
        if RANK == 0:
            print(f"{len(corpus.bytes):,} bytes in {corpus.documents:,} documents, on {DEVICE}")
        runs = {backend: train(corpus, args, backend) for backend in args.backend or ["auto"]}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if shards.group():
        dist.destroy_process_group()
    if RANK == 0:
        report(runs, args)


def report(runs: dict[str, tuple[ByteModel, list[float]]], args: argparse.Namespace) -> None:
    curves = {backend: losses for backend, (_, losses) in runs.items()}
    for backend, losses in curves.items():
        final = statistics.mean(losses[-max(1, args.steps // 10) :])
        print(f"{backend}: {losses[0]:.3f} bits/byte at first, {final:.3f} over the last tenth")
    if len(curves) > 1:
        gaps = [max(step) - min(step) for step in zip(*curves.values(), strict=True)]
        print(f"gap between backends: mean {statistics.mean(gaps):.4f}, largest {max(gaps):.4f}")
    plot(curves, f"{MIXERS[args.mixer]}, {args.context:,} bytes of context", args.plot)
    print(f"wrote {args.plot}")

    if args.generate:
        for backend, (model, _) in runs.items():
            with autocast():
                sample = generate(model, args.prompt, args.generate, args.temperature, args.seed)
            print(f"\nsample from {backend}, at temperature {args.temperature:g}:")
            print(printable(args.prompt + sample, sys.stdout.encoding or "utf-8"))


if __name__ == "__main__":
    main()
