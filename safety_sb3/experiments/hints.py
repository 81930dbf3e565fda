"""Commands that a message offers for pasting."""

import os
import shlex
import subprocess
from pathlib import Path


def resume_command(folder: Path) -> str:
    """The command that goes on in a folder, quoted so that the shell takes any name as it is."""
    words = ["safety-sb3", "resume", os.path.join(".", folder) if str(folder).startswith("-") else str(folder)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
