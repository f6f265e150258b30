"""Standing between a module and its callers, whichever way they call it."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ops_common._integrations.patch import Change, wrapped

# It is given the module, a function that runs it on named arguments, and the caller's arguments.
Handler = Callable[[Any, Callable[[dict[str, Any]], Any], dict[str, Any]], Any]


def _enter(module: Any, method: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    # Someone may keep our wrapper after the patch is undone, as accelerate's hooks do.
    if not hasattr(module, "_seqops_handler"):
        return method(*args, **keywords)
    if len(args) > len(module._seqops_positional):
        raise TypeError(f"{type(module).__name__} got too many positional arguments")
    names = module._seqops_positional[: len(args)]

    def run(call: dict[str, Any]) -> Any:
        rest = {name: value for name, value in call.items() if name not in names}
        return method(*(call[name] for name in names), **rest)

    return module._seqops_handler(run, dict(**dict(zip(names, args, strict=True)), **keywords))


def _entering(owner: type[Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    def innermost(self: Any, *args: Any, **keywords: Any) -> Any:
        run = functools.partial(stock, self, *args, **keywords)
        if not hasattr(owner, "_seqops_forward"):
            return run()
        call = dict(zip(self._seqops_positional, args, strict=False)) | keywords
        return owner._seqops_forward(self, run, call)

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        return _enter(self, functools.partial(innermost, self), *args, **keywords)

    if issubclass(owner, sys.modules["transformers.modeling_layers"].GradientCheckpointingLayer):
        # It checkpoints in a wrapper that it gives each subclass, and only if that is outermost.
        return vars(type(owner.__name__, (owner,), {"forward": forward}))["forward"]
    return forward


def _hooked_forward(module: Any) -> Callable[..., Any]:
    if "_old_forward" not in vars(module):
        raise AttributeError("_old_forward")
    forward = vars(module)["_old_forward"]
    return functools.update_wrapper(functools.partial(_enter, module, forward), forward)


def intercept(owner: type[Any], handler: Handler) -> Iterator[Change]:
    """Send every call of such a module through `handler`, perhaps more than once.

    If the class also gets a `_seqops_forward(module, stock, call)`, that runs in place of its own
    `forward`, inside every other wrapper.
    """
    parameters = list(inspect.signature(owner.forward).parameters.values())[1:]
    positional = tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)
    yield owner, "_seqops_handler", handler
    yield owner, "_seqops_positional", positional
    forward = wrapped(owner.forward, functools.partial(_entering, owner))
    yield owner, "forward", forward

    def __call__(self: Any, *args: Any, **keywords: Any) -> Any:
        stock = super(owner, self).__call__
        if "forward" in self.__dict__ or type(self).forward is not forward:
            # Other code has put in a `forward` of its own, which may never reach ours.
            return _enter(self, stock, *args, **keywords)
        return stock(*args, **keywords)

    yield owner, "__call__", __call__
    # Accelerate's hooks are such a `forward`, and keep the stock one under this name.
    yield (
        owner,
        "_old_forward",
        property(
            _hooked_forward,
            lambda module, forward: vars(module).__setitem__("_old_forward", forward),
            lambda module: vars(module).__delitem__("_old_forward"),
        ),
    )
