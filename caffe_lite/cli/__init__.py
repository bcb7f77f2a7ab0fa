"""The `caffe-lite` program: its entry point, its commands and the options that they share."""
