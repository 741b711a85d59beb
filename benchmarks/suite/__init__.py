"""Tasks with known poor and best scores, on which the defaults are tuned and compared."""
