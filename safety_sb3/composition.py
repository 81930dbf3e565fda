"""A released import path."""

from safety_sb3.handover import compose_stages as compose_stages
