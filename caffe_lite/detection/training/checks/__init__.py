"""Checks of a training net against its data and settings, run before training."""
