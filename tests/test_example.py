"""The training example. It runs in this process, since a new one takes seconds to import torch."""

import importlib
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

FOLDER = Path(__file__).parents[1] / "docs/examples/byte_lm"
SMALL = ["--steps=40", "--context=96", "--window=32", "--width=64", "--heads=2", "--layers=1"]
TEXT = b"one small document, na\xefve\r\n\r\n\r\nand another\n\n\n" * 9
MIXERS = pytest.mark.parametrize("mixer", ["eva", "gated-delta", "kda", "rwkv7"])


@pytest.fixture(scope="module")
def example():
    """The example's modules, whose plain names are importable only during this file's tests."""
    names = [path.stem for path in FOLDER.glob("*.py") if path.stem != "train"]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(FOLDER)
        yield SimpleNamespace(**{name: importlib.import_module(name) for name in names})
    for name in names:
        del sys.modules[name]


@pytest.fixture
def train(example, tmp_path, monkeypatch, capsys):
    """Run the script in a folder that has the file `text`, and return what it prints."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_bytes(TEXT)

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["train.py", *SMALL, *args])
        runpy.run_path(str(FOLDER / "train.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def untrained(example, device):
    def make(mixer, backend="torch", layers=2):
        torch.manual_seed(0)
        settings = example.model.Settings(32, 2, layers, 8, 4, backend, mixer)  # a window of 8
        model = example.model.ByteModel(settings).requires_grad_(False)
        for block in model.blocks if mixer == "rwkv7" else ():
            block.mixer.o_proj.reset_parameters()  # it starts at zero, which would hide the mixer
        return model.to(device)

    return make


def decoded(model, tokens, prompt):
    """The logits from a prompt of that many bytes, and then from a byte at a time."""
    caches = model.new_caches(*tokens.shape)
    pieces = tokens[:, :prompt], *tokens[:, prompt:].split(1, dim=1)
    return torch.cat([model.decode(piece, caches) for piece in pieces], 1)


@MIXERS
def test_it_learns_the_standard_library_and_prints_a_sample(train, tmp_path, mixer):
    printed = train(f"--mixer={mixer}")
    first, last = re.search(r"([\d.]+) bits/byte at first, ([\d.]+)", printed).groups()
    assert float(first) > 7.5
    assert float(last) < 5.5
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    sample = printed.split("sample from auto, at temperature 0.8:\ndef ")[1]
    assert len(sample.encode()) > 200


@MIXERS
def test_both_backends_learn_a_named_file_alike(train, mixer):
    # The interpreter's time goes by documents and heads. Any 32 bytes hold two documents or three.
    sizes = "--steps=3", "--batch=1", "--context=32", "--window=16", "--width=32", "--heads=1"
    backends = "--backend=triton", "--backend=torch"
    printed = train("text", f"--mixer={mixer}", "--generate=2", *sizes, *backends)
    assert "in 18 documents" in printed
    assert float(re.search(r"largest ([\d.]+)", printed)[1]) < 0.02
    assert re.findall(r"sample from (\w+)", printed) == ["triton", "torch"]


@pytest.mark.parametrize(("mixer", "ranks"), [("eva", 3), ("gated-delta", 2), ("rwkv7", 2)])
def test_torchrun_matches_one_process(train, device, mixer, ranks):
    args = [f"--mixer={mixer}", "--steps=20", "--batch=3", "--generate=2", "--collectives=gloo"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [
        *torchrun,
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        FOLDER / "train.py",
    ]
    printed = subprocess.check_output([*command, *SMALL, *args], text=True, timeout=600)
    pattern = r"([\d.]+) bits/byte at first, ([\d.]+)"
    (sharded,), (alone,) = (re.findall(pattern, text) for text in (printed, train(*args)))
    # The last printed digit, or on a GPU what bfloat16 rounding grows to.
    expected = pytest.approx(list(map(float, alone)), abs=0.0011 if device == "cpu" else 0.01)
    assert list(map(float, sharded)) == expected
    assert printed.count("sample from auto") == 1


@MIXERS
def test_it_learns_from_rows_whose_length_changes(train, example, monkeypatch, mixer):
    lengths, sample = set(), example.corpus.Corpus.sample

    def watched(corpus, batch, context):
        lengths.add(context)
        return sample(corpus, batch, context)

    monkeypatch.setattr(example.corpus.Corpus, "sample", watched)
    printed = train("text", f"--mixer={mixer}", "--steps=30", "--min-context=9", "--generate=0")
    first, last = re.search(r"([\d.]+) bits/byte at first, ([\d.]+)", printed).groups()
    assert float(last) < float(first) - 1
    assert len(lengths) > 10
    assert min(lengths) >= 9


def test_a_greedy_sample_recites_the_text(train):
    # Python hands over an argument's invalid byte as a surrogate.
    flags = "--prompt=small document, na\udcef", "--generate=3", "--temperature=0"
    printed = train("text", "--learning-rate=2e-2", *flags)
    assert printed.endswith("at temperature 0:\nsmall document, na\\xefve\n\n")


def test_the_sample_can_be_left_out(train):
    assert train("text", "--steps=1", "--generate=0").endswith("wrote loss.png\n")


@pytest.mark.parametrize("mixer", ["gated-delta", "rwkv7"])
def test_a_recurrent_mixer_keeps_documents_apart(untrained, device, mixer):
    model, tokens = untrained(mixer), torch.randint(256, (2, 9), device=device)
    doc_ids = torch.tensor([[1] * 4 + [2] * 5, [2] * 9], device=device)
    logits = model(tokens, doc_ids)
    torch.testing.assert_close(logits[:1, 4:], model(tokens[:1, 4:], doc_ids[:1, 4:]))
    torch.testing.assert_close(logits[1:], model(tokens[1:], doc_ids[1:]))


@MIXERS
@pytest.mark.parametrize("prompt", [1, 8, 11])
def test_decoding_gives_the_logits_of_one_forward(untrained, device, mixer, prompt):
    model = untrained(mixer)
    tokens = torch.randint(256, (2, 27), device=device)
    expected = model(tokens, torch.ones_like(tokens))
    torch.testing.assert_close(decoded(model, tokens, prompt), expected)


@MIXERS
def test_decoding_with_the_kernels_under_autocast(untrained, device, mixer):
    tokens = torch.tensor([list(b"def main()")], device=device)
    expected = untrained(mixer, layers=1)(tokens, torch.ones_like(tokens))
    with torch.autocast(device, torch.bfloat16):
        logits = decoded(untrained(mixer, "triton", layers=1), tokens, 7)
    assert logits.dtype == torch.bfloat16
    errors = (logits - expected).norm(dim=2) / expected.norm(dim=2)
    assert errors.max() < 2 * torch.finfo(torch.bfloat16).eps


@MIXERS
def test_greedy_bytes_are_the_likeliest_of_one_forward(example, untrained, device, mixer):
    model = untrained(mixer)
    sample = example.generate.generate(model, b"abc", 12, temperature=0, seed=0)
    tokens = torch.tensor([list(b"abc" + sample)], device=device)
    assert len(sample) == 12
    assert list(sample) == model(tokens, torch.ones_like(tokens))[0, 2:-1].argmax(1).tolist()


def test_the_seed_decides_the_sample(example, untrained):
    model = untrained("eva")
    first, again, other = (example.generate.generate(model, b"a", 8, 1, seed) for seed in (0, 0, 1))
    assert first == again != other


def test_the_temperature_divides_the_logits(example, untrained):
    model = untrained("eva", layers=0)
    model.head[1].weight.zero_()
    model.head[1].bias.fill_(-100)[:2] = torch.tensor([1.0, 3.0]).log()
    sample = example.generate.generate(model, b"a", 1000, temperature=0.5, seed=0)
    assert sample.count(1) == pytest.approx(900, abs=30)  # odds of 3² to 1, within 3σ


@pytest.mark.parametrize(("encoding", "letter"), [("utf-8", "é"), ("ascii", "\\xe9")])
def test_any_bytes_print_safely(example, encoding, letter):
    text = example.generate.printable(b"\xc3\xa9\t\xff\x1b[2J\r\n\xc3", encoding)
    assert text == letter + "\t\\xff\\x1b[2J\\r\n\\xc3"


@pytest.mark.parametrize(
    ("arg", "message"),
    [
        ("absent", "No such file"),
        ("short", "needs more text than 3 bytes"),
        ("--plot=short", "--plot must be a .png"),
        ("--chunk=5", "multiple of chunk_size 5"),
        ("--prompt=", "--prompt must have at least one byte"),
        ("--generate=-1", "--generate must be from 0"),
        ("--generate=9999999999", "--generate must be from 0"),
        ("--temperature=-1", "--temperature must be finite and at least 0"),
        ("--temperature=inf", "--temperature must be finite and at least 0"),
        ("--temperature=nan", "--temperature must be finite and at least 0"),
    ],
)
def test_bad_input_is_named(train, tmp_path, capsys, arg, message):
    (tmp_path / "short").write_text("ab")
    with pytest.raises(SystemExit, match=r"^2$"):
        train(arg)
    printed = capsys.readouterr()
    assert message in printed.err
    assert "bits/byte" not in printed.out + printed.err
    assert (tmp_path / "short").read_text() == "ab"
