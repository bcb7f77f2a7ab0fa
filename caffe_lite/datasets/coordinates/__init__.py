"""The coordinate systems of annotated boxes, their inference, and conversion to image pixels."""
