#!/usr/bin/env python3
"""The same as `caffe-lite test`."""

from caffe_lite.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(command="test"))
