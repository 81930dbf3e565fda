"""Filters as C99. `__init__.pyi` lists the names, which are imported on first use."""

import sys

import lazy_loader

import safety_sb3 as s3

# Its `__dir__` would hide the hooks.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)

SAFETY_SB3_API = 1


@s3.hookimpl
def safety_sb3_commands() -> list[s3.CommandSpec]:
    """`safety-sb3 export-c`."""
    return [s3.CommandSpec("export-c", f"{__name__}.command:export_c", "Write a certified filter as C99.")]


# If this package is imported first, safety_sb3 has looked for its hooks before they were defined.
s3.register_plugin(sys.modules[__name__], "deploy")
