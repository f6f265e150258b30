"""Lets pip find the packages of this repository that are on no index.

Each package links to this file. Under pip, a sibling becomes a direct reference to the same
checkout or commit. Every other build, and any build from an sdist, gets a plain version pin.
"""

import os
import subprocess
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface

REPOSITORY = Path(__file__).resolve().parent


def _git(*args: str) -> str:
    return subprocess.check_output(["git", *args], cwd=REPOSITORY, text=True).strip()


def _requirement(name: str, folder: str, version: str) -> str:
    if "PIP_BUILD_TRACKER" not in os.environ or not (REPOSITORY / folder).is_dir():
        return f"{name}=={version}"
    temporary = any(p.startswith(("pip-req-build-", "pip-install-")) for p in REPOSITORY.parts)
    if not (temporary and (REPOSITORY / ".git").exists()):
        return f"{name} @ {(REPOSITORY / folder).as_uri()}"
    # pip deletes its clone, so refer to where that came from. pip 23 wants a host in a file URL.
    origin = _git("remote", "get-url", "origin").replace("file:///", "file://localhost/")
    return f"{name} @ git+{origin}@{_git('rev-parse', 'HEAD')}#subdirectory={folder}"


class Siblings(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        metadata["dependencies"] = [
            _requirement(name, folder, metadata["version"])
            for name, folder in self.config["siblings"].items()
        ]
