"""The settings that were edited in a py-faster-rcnn checkout's sources, which are never run."""
