"""The initial weights of a training run: pretrained backbones, earlier detectors and fillers."""
