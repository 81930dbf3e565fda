"""A released import path."""

from safety_sb3.updates.soap import Soap as Soap
