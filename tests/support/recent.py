"""Only recent events alert, and the simulator's jobs are months old unless they are told otherwise."""

import time
from dataclasses import replace


def starting_now(job):
    return replace(job, start_ns=time.time_ns())
