"""Continuing a prompt, a byte at a time."""

import torch
from model import ByteModel


@torch.no_grad()
def generate(model: ByteModel, prompt: bytes, count: int, temperature: float, seed: int) -> bytes:
    """The `count` bytes after a prompt of at least one. A temperature of 0 is greedy."""
    generator = torch.Generator().manual_seed(seed)
    caches = model.new_caches(1, len(prompt) + count)
    sample, unread = bytearray(), list(prompt)
    for _ in range(count):
        tokens = torch.tensor([unread], device=model.embedding.weight.device)
        logits = model.decode(tokens, caches)[0, -1].cpu()
        # With Gumbel noise, the largest is a draw from softmax(logits / temperature).
        noise = -torch.empty(256, dtype=torch.float64).exponential_(generator=generator).log()
        unread = [int((logits + temperature * noise).argmax())]
        sample.extend(unread)
    return bytes(sample)


def printable(data: bytes, encoding: str) -> str:
    """UTF-8 text with escapes for invalid bytes, control codes, and what `encoding` lacks."""
    text = data.decode(errors="backslashreplace")
    text = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
    return text.encode(encoding, "backslashreplace").decode(encoding)
