"""Scores, speed and memory on Atari."""
