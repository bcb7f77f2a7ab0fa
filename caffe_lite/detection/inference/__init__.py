"""The stages of inference: model loading, preprocessing, batching, prediction, postprocessing."""
