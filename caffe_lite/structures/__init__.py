"""Boxes, anchors, detections and class names. See docs/conventions.md for their layouts."""
