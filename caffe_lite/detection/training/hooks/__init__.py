"""Callbacks that the trainer calls before, during and after its loop."""
