#!/usr/bin/env python3
"""A script under py-faster-rcnn's name that runs `caffe-lite reval`."""

from caffe_lite.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(command="reval"))
