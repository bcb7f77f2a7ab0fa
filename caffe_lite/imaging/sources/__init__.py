"""Frame sources: the sequences of images that a detector can stream."""
