"""The entry point of `python -m caffe_lite`."""

from caffe_lite.cli.main import main

raise SystemExit(main())
