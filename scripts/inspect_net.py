#!/usr/bin/env python3
"""A script that runs `caffe-lite inspect`."""

from caffe_lite.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(command="inspect"))
