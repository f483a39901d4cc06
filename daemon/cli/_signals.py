import signal


def end_as_at_ctrl_c() -> None:
    """`timeout`, a CI runner and a closed terminal stop a command by signals that would skip its cleaning up."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:  # nohup has its own wish
            signal.signal(number, signal.default_int_handler)
