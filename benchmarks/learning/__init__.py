"""Scores on tasks with vector observations."""
