"""One module for each command: parse the arguments, call the library, print the result.

Each imports the library inside its function, so that `--help` is fast.
"""
