"""Environment adapters. Each module needs its own optional dependency, so none is imported here."""
