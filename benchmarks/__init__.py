"""Measurements, by subject. Run each from the root of the checkout, as in `python -m benchmarks.suite`."""
