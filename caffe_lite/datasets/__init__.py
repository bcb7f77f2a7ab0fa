"""Datasets: discovery on disk, annotation formats, validation, splits and proposals."""
