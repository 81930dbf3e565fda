"""Runs an exported C filter on rows of inputs: on this machine, or on an emulated Cortex-M4F."""

import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

HERE = Path(__file__).parent
STRICT = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "-Wdouble-promotion", "-Wvla"]
SANITIZED = ["-O1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
CORTEX_M4F = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-O2"]
QEMU = "qemu-system-arm -M mps2-an386 -display none -monitor none -serial none -semihosting -icount shift=0 -kernel"


class Answers(NamedTuple):
    actions: np.ndarray
    value: np.ndarray
    intervened: np.ndarray
    start_value: np.ndarray
    nanoseconds: np.ndarray


def run(*command, **kwargs):
    done = subprocess.run(command, capture_output=True, check=False, **kwargs)
    assert done.returncode == 0, (command, done.returncode, done.stdout[-500:], done.stderr.decode()[-3000:])
    return done.stdout


def _packed(obs, actions, begins):
    return np.column_stack([np.broadcast_to(begins, len(obs)), obs, actions]).astype(np.float32).tobytes()


def _unpacked(content, n):
    rows = np.frombuffer(content, np.float32).reshape(n, -1)
    return Answers(rows[:, :-4], *rows[:, -4:].T)


def on_host(folder, obs, actions, begins=False, flags=("-O3",)):
    sources = folder / "shield.c", HERE / "rows.c", HERE / "host.c"
    run("cc", *STRICT, *flags, "-I", folder, *sources, "-o", folder / "host", "-lm")
    return _unpacked(run(folder / "host", input=_packed(obs, actions, begins)), len(obs))


def _run_firmware(folder, *more):
    linking = "-nostartfiles", "--specs=nano.specs", "-T", HERE / "board.ld", "-Wl,--gc-sections"
    sources = folder / "shield.c", HERE / "rows.c", HERE / "board.c", *more
    run("arm-none-eabi-gcc", *STRICT, *CORTEX_M4F, *linking, "-I", folder, *sources, "-o", folder / "board.elf", "-lm")
    run(*QEMU.split(), "board.elf", cwd=folder, timeout=1200)


def on_board(folder, obs, actions, begins=False):
    """The answers, whose nanoseconds are instructions, and the bytes of flash and of RAM of the whole firmware."""
    _run_firmware(folder, "-DSHIELD_NO_MAIN", folder / "self_test.c")
    (folder / "in.bin").write_bytes(_packed(obs, actions, begins))
    _run_firmware(folder)
    content = (folder / "out.bin").read_bytes()
    ram, counted = np.frombuffer(content[-8:], np.uint32).tolist()
    assert abs(counted - 200_000) <= 80, "the clock does not count instructions"
    text, data = map(int, run("arm-none-eabi-size", folder / "board.elf").split(b"\n")[1].split()[:2])
    return _unpacked(content[:-8], len(obs)), text + data, ram


def spoiled(rng, rows, share=0.01):
    """A copy in which some entries are not finite, huge, or tiny."""
    bad = rng.choice([np.nan, np.inf, -np.inf, 3e38, -1e6, 1e-42, -0.0], np.shape(rows))
    return np.where(rng.random(bad.shape) < share, bad, rows).astype(np.float32)
