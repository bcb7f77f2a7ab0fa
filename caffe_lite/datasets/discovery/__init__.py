"""Discovery of a dataset's images, annotation files and splits on disk."""
