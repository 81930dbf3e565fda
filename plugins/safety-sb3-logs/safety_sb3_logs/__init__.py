"""Learn safe sets from logged transitions: record and read logs, fit a simulator to them, and clone their controller.

`__init__.pyi` lists the names. They are imported on first use, so that listing the plugin does not import torch.
"""

import sys

import lazy_loader

import safety_sb3 as s3

# Its `__dir__` would hide the hooks.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)

SAFETY_SB3_API = 1


@s3.hookimpl
def safety_sb3_envs() -> list[s3.EnvSpec]:
    """A fitted simulator, which its keyword `simulator` gives."""
    return [
        s3.EnvSpec("safety_sb3/Learned-v0", f"{__name__}.envs:LearnedEnv", 200, f"{__name__}.envs:LearnedTensorEnv")
    ]


@s3.hookimpl
def safety_sb3_commands() -> list[s3.CommandSpec]:
    """`safety-sb3 logs` and `safety-sb3 replay`."""
    return [
        s3.CommandSpec("logs", f"{__name__}.commands:app", "Record and inspect logs, and learn from them."),
        s3.CommandSpec("replay", f"{__name__}.robot_commands:replay", "Try a filter on a recorded log."),
    ]


# If this package is imported first, safety_sb3 has looked for its hooks before they were defined.
s3.register_plugin(sys.modules[__name__], "logs")
