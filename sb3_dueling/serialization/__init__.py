"""Serialization of models, replay buffers and checkpoints, in the current and earlier formats."""
