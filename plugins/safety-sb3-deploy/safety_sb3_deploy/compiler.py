"""The C compiler of this machine."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import safety_sb3 as s3

_FLAGS = "-std=c99", "-O3", "-ffp-contract=off"


def find() -> list[str] | None:
    """The command in the variable CC, or else `cc`, if it exists."""
    command = shlex.split(os.environ.get("CC") or "cc")
    return command if shutil.which(command[0]) else None


def build(out: Path, *arguments: str | Path) -> Path:
    """Compile and link."""
    if (command := find()) is None:
        raise s3.ContractError("There is no C compiler. Install one as cc, or name yours in the variable CC.")
    done = subprocess.run(
        [*command, *_FLAGS, *arguments, "-o", out, "-lm"], capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise s3.ContractError(f"{command[0]} failed. CC must be a compiler for this machine.\n{done.stderr[-2000:]}")
    return out


def code_hash(source: str, header: str) -> str:
    """Of all that is compiled. It leaves out what the header says of the certificate, which comes after the code."""
    declarations = re.sub(r"(?m)^#define \w+_START_LEVEL .*\n", "", header.partition("*/")[2])
    return hashlib.sha256((source + declarations).encode()).hexdigest()
