"""The graph searches behind `DetectorSpec`. They follow the wiring, not the layer names."""
