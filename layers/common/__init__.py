"""Base classes and helpers that several layer families share. No layer type is defined here."""
