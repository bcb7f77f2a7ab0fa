"""The components of the trainer: data loading, checks, initial weights and hooks."""
