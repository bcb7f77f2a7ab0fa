"""Seeded fuzzing of every reader. The tests run a few inputs, and the fuzz benchmark runs many."""
