"""Putting a delta rule's ops in Hugging Face's models."""

import importlib
import re
import warnings

from ops_common._integrations.patch import Patch
from ops_common._integrations.transformers.families import (
    Family,
    changes,
    load,
    tested_names,
    untested_names,
)
from ops_common._integrations.transformers.rule import Rule
from ops_common._integrations.transformers.selfcheck import self_check
from ops_common._runtime.backends import Backend, check_backend

# The patch depends on private calls, so the newest moves on only once the tests pass on it.
_OLDEST, _NEWEST = (5, 17, 0), (5, 27, 1)


class TransformersPatch(Patch):
    """A `Patch` whose `families` names the folders of `transformers.models` that it covers."""

    def __init__(self, families: list[Family], backend: Backend, fuse: bool) -> None:
        super().__init__(list(changes(families, backend, fuse)))
        self.families = tuple(sorted(family.name for family in families))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(families={self.families})"


def _checked(rule: Rule, families: list[Family], version: str) -> list[Family]:
    """`families`, which must pass the self-check, and any new ones that do."""
    for family in families:
        self_check(family, version)
    passed = list(families)
    for name in untested_names(rule):
        try:
            family = load(rule, name)
            self_check(family, version)
        except (ImportError, RuntimeError) as error:
            warnings.warn(f"patch_transformers leaves {name} as it is: {error}", stacklevel=4)
        else:
            passed.append(family)
    return passed


def patch_rule(rule: Rule, backend: Backend) -> TransformersPatch:
    """The body of each package's `patch_transformers`."""
    check_backend(backend)
    version = importlib.import_module("transformers").__version__
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    if release < _OLDEST:
        raise RuntimeError(
            f"patch_transformers needs transformers {_OLDEST[0]}.{_OLDEST[1]} or later, "
            f"got {version}"
        )
    families = [load(rule, name) for name in tested_names(rule)]
    # A development build has changes that its number does not tell.
    tested = release <= _NEWEST and bool(re.fullmatch(r"[\d.]+", version))
    return TransformersPatch(
        families if tested else _checked(rule, families, version), backend, tested
    )
