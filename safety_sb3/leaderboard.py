"""The league: an archive of the best controls and disturbances, and the evaluator that scores them."""

from safety_sb3.league.board import Leaderboard
from safety_sb3.league.evaluator import LeagueEvaluator

__all__ = ["Leaderboard", "LeagueEvaluator"]
