"""A released import path."""

from safety_sb3.engine.two_players import TwoPlayers as TwoPlayers
