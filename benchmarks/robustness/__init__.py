"""Behavior under malformed input, crashes and long runs."""
