"""Model authoring: prototxt generation, fitting to a dataset, fine-tuning and compression."""
