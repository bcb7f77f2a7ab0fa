"""Image decoding, frame sources, preprocessing and prefetching."""
