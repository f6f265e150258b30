"""Makes a package depend on the packages of this repository that its `tool.uv.sources` lists.

Each package links to this file. A dependency is an exact pin, which no public index can satisfy:
our versions end in a local label, `+seqops`, and public indexes refuse those. uv finds the pinned
package through `tool.uv.sources`. pip reads no such table, so under pip the pin becomes a direct
reference to the same checkout or commit. A build from an sdist keeps the sdist's pins.
"""

import os
import subprocess
from pathlib import Path
from typing import Any

from hatchling.metadata.core import load_toml
from hatchling.metadata.plugin.interface import MetadataHookInterface

REPOSITORY = Path(__file__).resolve().parent


def _git(*args: str) -> str:
    return subprocess.check_output(["git", *args], cwd=REPOSITORY, text=True).strip()


def _url(folder: Path) -> str:
    temporary = any(p.startswith(("pip-req-build-", "pip-install-")) for p in REPOSITORY.parts)
    if not (temporary and (REPOSITORY / ".git").exists()):
        return folder.as_uri()
    # pip deletes its clone, so refer to where that came from. pip 23 wants a host in a file URL.
    origin = _git("remote", "get-url", "origin").replace("file:///", "file://localhost/")
    subdirectory = folder.relative_to(REPOSITORY).as_posix()
    return f"git+{origin}@{_git('rev-parse', 'HEAD')}#subdirectory={subdirectory}"


class Siblings(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        sources = load_toml(str(Path(self.root, "pyproject.toml")))["tool"]["uv"]["sources"]
        metadata["dependencies"] = [
            f"{name} @ {_url(Path(self.root, source['path']).resolve())}"
            if "PIP_BUILD_TRACKER" in os.environ
            else f"{name}=={metadata['version']}"
            for name, source in sources.items()
        ]
