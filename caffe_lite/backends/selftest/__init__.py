"""Test cases that compare one device or code path with another at run time."""
