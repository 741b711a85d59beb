"""The Numba backend. It imports Numba, so it is imported only when selected."""
