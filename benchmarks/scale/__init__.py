"""Time and memory with large datasets."""
