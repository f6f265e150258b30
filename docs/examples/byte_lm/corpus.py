"""Text as packed rows of bytes."""

import sysconfig
from pathlib import Path

import torch
from torch import Tensor

SEPARATOR = b"\n\n\n"


def standard_library() -> list[Path]:
    return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))


class Corpus:
    """Files joined end to end. A document ends with its file, or at two blank lines."""

    def __init__(self, files: list[Path]) -> None:
        texts = (path.read_bytes().replace(b"\r\n", b"\n") for path in files)
        documents = [part + b"\n" for text in texts for part in text.split(SEPARATOR) if part]
        if not documents:
            raise ValueError(f"no text in {', '.join(map(str, files))}")
        self.documents = len(documents)
        self.bytes = torch.frombuffer(bytearray(b"".join(documents)), dtype=torch.uint8)
        lengths = torch.tensor([len(document) for document in documents])
        self.doc_ids = torch.arange(1, len(documents) + 1).int().repeat_interleave(lengths)

    def sample(self, batch: int, context: int) -> tuple[Tensor, Tensor, Tensor]:
        """Bytes, their document ids, and the next bytes (-100 where a document ends)."""
        index = torch.randint(len(self.bytes) - context, (batch, 1)) + torch.arange(context)
        doc_ids = self.doc_ids[index]
        targets = self.bytes[index + 1].long().masked_fill(self.doc_ids[index + 1] != doc_ids, -100)
        return self.bytes[index].long(), doc_ids, targets
