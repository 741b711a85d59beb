"""Soak tests, crash recovery and golden runs."""
