"""The archive of past players. Its public names are in `safety_sb3.leaderboard`."""
