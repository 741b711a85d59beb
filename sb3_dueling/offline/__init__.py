"""Offline datasets: reading episodes, storing them, and sampling them along with the replay buffer."""
