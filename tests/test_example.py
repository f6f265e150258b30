import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

TRAIN = Path(__file__).parents[1] / "docs/examples/byte_lm/train.py"
SMALL = ["--steps=40", "--context=96", "--window=32", "--width=64", "--heads=2", "--layers=1"]
MIXERS = pytest.mark.parametrize("mixer", ["--mixer=eva", "--mixer=gated-delta", "--mixer=rwkv7"])


def train(folder, *args):
    command = [sys.executable, TRAIN, *SMALL, *args]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@MIXERS
def test_it_learns_the_standard_library(tmp_path, mixer):
    result = train(tmp_path, mixer)
    assert result.returncode == 0, result.stderr
    first, last = re.search(r"([\d.]+) bits/byte at first, ([\d.]+)", result.stdout).groups()
    assert float(first) > 7.5
    assert float(last) < 5.5
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@MIXERS
def test_both_backends_learn_a_named_file_alike(tmp_path, mixer):
    (tmp_path / "text").write_bytes(
        b"one small document, na\xefve\r\n\r\n\r\nand another\n\n\n" * 9
    )
    result = train(
        tmp_path, "text", mixer, "--steps=3", "--batch=1", "--backend=triton", "--backend=torch"
    )
    assert "in 18 documents" in result.stdout, result.stderr
    assert float(re.search(r"largest ([\d.]+)", result.stdout)[1]) < 0.02


@pytest.mark.parametrize(("file", "name"), [("gated_delta.py", "GatedDelta"), ("rwkv.py", "Rwkv7")])
def test_a_recurrent_mixer_keeps_documents_apart(monkeypatch, file, name):
    monkeypatch.syspath_prepend(TRAIN.parent)
    torch.manual_seed(0)
    mixer = runpy.run_path(TRAIN.with_name(file))[name](16, 2, "torch")
    x, doc_ids = torch.randn(2, 9, 16), torch.tensor([[1] * 4 + [2] * 5, [2] * 9])
    mixed = mixer(x, doc_ids)
    torch.testing.assert_close(mixed[:1, 4:], mixer(x[:1, 4:], doc_ids[:1, 4:]))
    torch.testing.assert_close(mixed[1:], mixer(x[1:], doc_ids[1:]))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["absent"], "No such file"),
        (["short"], "needs more text than 3 bytes"),
        (["--plot=short"], "--plot must be a .png"),
        (["--chunk=5"], "multiple of chunk_size 5"),
    ],
)
def test_bad_input_is_named(tmp_path, args, message):
    (tmp_path / "short").write_text("ab")
    result = train(tmp_path, *args)
    assert result.returncode == 2
    assert message in result.stderr
    assert (tmp_path / "short").read_text() == "ab"
