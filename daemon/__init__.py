"""The process: command line, config, discovery, tailing and HTTP."""
