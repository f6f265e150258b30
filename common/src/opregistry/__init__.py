"""Find ops by name, whichever installed package provides them.

Importing this package and listing ops loads neither torch nor triton.
"""

from opregistry._plugins import OpSpec, hookimpl
from opregistry._registry import get, names, register, spec

__all__ = ["OpSpec", "get", "hookimpl", "names", "register", "spec"]
