"""The metrics of one run, worker and device, across all its captures."""
