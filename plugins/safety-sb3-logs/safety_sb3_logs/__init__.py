"""Learn safe sets from logged transitions: record and read logs, fit a simulator to them, and clone their controller.

Names are imported on first use, so that listing the plugin does not import torch.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

import safety_sb3 as s3

if TYPE_CHECKING:
    from safety_sb3_logs.cloning import clone
    from safety_sb3_logs.collecting import collect
    from safety_sb3_logs.files import add_to_log, read_log
    from safety_sb3_logs.log import Log
    from safety_sb3_logs.simulator import Simulator, fit

__all__ = ["Log", "Simulator", "add_to_log", "clone", "collect", "fit", "read_log"]

SAFETY_SB3_API = 1
_HOMES = dict(zip(__all__, ["log", "simulator", "files", "cloning", "collecting", "simulator", "files"], strict=True))


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


@s3.hookimpl
def safety_sb3_envs() -> list[s3.EnvSpec]:
    """A fitted simulator, which its keyword `simulator` gives."""
    return [
        s3.EnvSpec("safety_sb3/Learned-v0", f"{__name__}.envs:LearnedEnv", 200, f"{__name__}.envs:LearnedTensorEnv")
    ]


@s3.hookimpl
def safety_sb3_commands() -> list[s3.CommandSpec]:
    """`safety-sb3 logs`."""
    return [s3.CommandSpec("logs", f"{__name__}.commands:app", "Record and inspect logs, and learn from them.")]


# If this package is imported first, safety_sb3 has looked for its hooks before they were defined.
s3.register_plugin(sys.modules[__name__], "logs")
