"""The layers of two-stage detectors: data, anchor targets, proposals, RoI sampling and pooling."""
