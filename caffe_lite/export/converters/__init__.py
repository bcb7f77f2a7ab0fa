"""The ONNX converter of each layer type, in modules named after those of layers/.

`export.registry` imports every module here. Symbols have Caffe's layout, NCHW.
"""
