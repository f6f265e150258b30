"""Comparing a tiny model, stock and patched, on an untested release of transformers."""

import contextlib
import copy
import importlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ops_common._integrations.patch import Patch
from ops_common._integrations.transformers.adapters import functions
from ops_common._integrations.transformers.families import Family, changes
from ops_common._integrations.transformers.packing import obstacle
from ops_common._integrations.transformers.tiny import VOCABULARY, tiny_model

# Rounding in float32 gives under 1e-4, and a leak or a stale state over 1e-1.
_TOLERANCE = 1e-3
_LENGTHS = [7, 2, 9]

# A check gives the stock logits, and a function for the patched model's, which should be the same.
_Check = tuple[Tensor, Callable[[], Tensor]]


def _forward(model: Any, tokens: Tensor) -> _Check:
    return model(tokens).logits, lambda: model(tokens).logits


def _packed(model: Any, tokens: Tensor) -> _Check | None:
    if obstacle(model.get_decoder(), {}, 1):  # The patch refuses such a call.
        return None
    row, lengths = tokens[:1], torch.tensor(_LENGTHS)
    ids = torch.arange(len(_LENGTHS)).repeat_interleave(lengths)[None]
    marks = {
        "position_ids": torch.cat([torch.arange(length) for length in _LENGTHS])[None],
        "seq_idx": ids,
        "cu_seq_lens_q": torch.nn.functional.pad(lengths.cumsum(0), (1, 0)),
        "attention_mask": ids + 1,
    }
    alone = torch.cat([model(document).logits for document in row.split(_LENGTHS, 1)], 1)
    return (
        alone.expand(len(marks), -1, -1),
        lambda: torch.cat([model(row, **{name: mark}).logits for name, mark in marks.items()]),
    )


def _generate(model: Any, tokens: Tensor, **options: Any) -> Tensor:
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(tokens, max_new_tokens=4, **options).logits)


def _left_padded(model: Any, tokens: Tensor) -> _Check:
    mask = (torch.arange(tokens.shape[1]) >= torch.tensor([[0], [5]])).long()

    def logits() -> Tensor:
        return _generate(model, tokens * mask, attention_mask=mask)

    return logits(), logits


def _assisted(model: Any, tokens: Tensor) -> _Check | None:
    if getattr(model, "_is_stateful", False):  # Transformers refuses to assist it.
        return None
    # With the opposite logits, its drafts are all rejected.
    assistant = copy.deepcopy(model)
    assistant.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight)
    assistant.generation_config.update(num_assistant_tokens=2, assistant_confidence_threshold=0.0)
    prompt = tokens[:1]
    return _generate(model, prompt), lambda: _generate(model, prompt, assistant_model=assistant)


def _rollback(model: Any, tokens: Tensor) -> _Check:
    def logits() -> Tensor:
        cache = importlib.import_module("transformers").DynamicCache(config=model.config)
        model(tokens[:, :8], None, None, cache)
        cache.activate_past_recording()
        model(torch.cat([tokens[:, 8:10], tokens[:, :3]], 1), None, None, cache)
        cache.crop(-3)
        return model(tokens[:, 10:], None, None, cache).logits

    return model(tokens).logits[:, 10:], logits


_CHECKS: dict[str, Callable[[Any, Tensor], _Check | None]] = {
    "forward": _forward,
    "packed documents": _packed,
    "left-padded generation": _left_padded,
    "assisted decoding": _assisted,
    "rollback": _rollback,
}


@contextlib.contextmanager
def _isolated(family: Family) -> Iterator[None]:
    """Quiet float32 on the CPU, whatever the caller has set, which is all put back afterwards."""
    logging = importlib.import_module("transformers").logging
    with contextlib.ExitStack() as stack:
        for context in (
            torch.device("cpu"),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            warnings.catch_warnings(),
        ):
            stack.enter_context(context)
        torch.default_generator.manual_seed(0)
        warnings.simplefilter("ignore")
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        # It would multiply in bfloat16 if the caller has lowered the matmul precision.
        stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
        torch._C._set_mkldnn_enabled(False)
        # Where fla is installed, transformers may choose it even for the CPU.
        names = [
            x
            for x in (*functions(family.rule), "causal_conv1d_update")
            if hasattr(family.module, x)
        ]
        plain = [(family.module, x, inspect.unwrap(getattr(family.module, x))) for x in names]
        stack.enter_context(Patch(plain))
        yield


def _compare(family: Family, expected: Tensor, patched: Callable[[], Tensor]) -> None:
    with Patch(list(changes([family], "torch"))):
        error = float((patched() - expected).norm() / expected.norm())
    if not error <= _TOLERANCE:
        raise RuntimeError(f"the patched model's logits are {error:.1e} off the stock model's")


def self_check(family: Family, version: str) -> None:
    """Raise `RuntimeError`, naming the check, unless the patch keeps this family's results."""
    name = "building a tiny model"
    with _isolated(family):
        try:
            model = tiny_model(family)
            tokens = torch.randint(1, VOCABULARY, (2, sum(_LENGTHS)))
            for name in _CHECKS:
                if check := _CHECKS[name](model, tokens):
                    _compare(family, *check)
        except Exception as error:
            raise RuntimeError(
                f"cannot patch transformers {version}: {family.name} fails the self-check "
                f"'{name}' with {type(error).__name__}: {error}"
            ) from error
