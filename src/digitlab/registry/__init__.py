"""Lineage, the promotion gate, alias history and the leaderboard."""
