"""Annotation readers, one module per file format, and the parsers that they share."""
