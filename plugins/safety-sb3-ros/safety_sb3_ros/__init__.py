"""A filter as a ROS 2 node, and the names of topics and fields that the node shares with the reader of bags.

It imports neither safety_sb3 nor torch, so that a robot needs neither.
"""

from safety_sb3_ros.errors import SetupError
from safety_sb3_ros.fields import Field, Reading
from safety_sb3_ros.topics import Topics

__all__ = ["Field", "Reading", "SetupError", "Topics"]
