"""The algorithms of sb3-contrib for safety_sb3, in every mode. Each runs its own `train`."""

import safety_sb3 as s3

SAFETY_SB3_API = 1


@s3.hookimpl
def safety_sb3_algorithms() -> list[s3.AlgorithmSpec]:
    """The four algorithms. They are named and not imported, so that listing them does not import torch."""
    modules = {"TQC": "tqc", "QRDQN": "qrdqn", "TRPO": "trpo", "MaskablePPO": "maskable_ppo"}
    return [s3.AlgorithmSpec(name, f"{__name__}.{module}:Abstract{name}") for name, module in modules.items()]
