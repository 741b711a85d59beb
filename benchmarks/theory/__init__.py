"""Small tasks with known values, one for each part of the algorithm."""
