"""One module per command of `caffe-lite`.

Each module defines `add_arguments(parser)` and `run_command(args)`, which returns an exit status,
or None for success. To add a command, write its module and list it in
`caffe_lite.cli.main.COMMAND_SUMMARIES`. Only the chosen command's module is imported.
"""
