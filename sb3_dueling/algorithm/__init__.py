"""The base classes of ``DuelingDoubleDQN``, which divide the work as SB3's own base classes do."""
