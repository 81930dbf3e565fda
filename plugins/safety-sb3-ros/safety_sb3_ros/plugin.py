"""`safety-sb3 export-ros`. Only safety_sb3 imports this."""

import safety_sb3 as s3

SAFETY_SB3_API = 1


@s3.hookimpl
def safety_sb3_commands() -> list[s3.CommandSpec]:
    """The one command."""
    return [s3.CommandSpec("export-ros", "safety_sb3_ros.exporting:command", "Write a filter for the ROS 2 node.")]
