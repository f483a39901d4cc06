"""Real MindSpore on CPU under its DynamicProfilerMonitor. Usage: TOOLS FOLDER OUTPUT step|callback

It trains until FOLDER/stop exists, and then prints whether its poller was still alive.
"""

import os
import sys
import time
from argparse import Namespace
from pathlib import Path

STEP_SECONDS = 0.025


def main(tools, folder, output, way):
    sys.path[0] = tools
    import mindspore as ms
    from mindspore.profiler import DynamicProfilerMonitor
    from train_mindspore_cpu import build_training, enable_op_range

    class Monitor(DynamicProfilerMonitor):
        def _create_shm(self):
            self._shm_name += f"-{os.getpid()}"  # or all jobs that begin in the same hour share one poller
            super()._create_shm()

    class Pacing(ms.Callback):
        """Makes up for delays, so that a busy machine does not change the job's mean pace."""

        due = None

        def wait(self):
            self.due = (self.due or time.monotonic()) + STEP_SECONDS
            time.sleep(max(0, self.due - time.monotonic()))
            if is_over := Path(folder, "stop").exists():
                print("poller alive:", monitor._process.is_alive(), flush=True)
            return is_over

        def on_train_step_end(self, context):
            if self.wait():
                context.request_stop()

    ms.set_context(mode=ms.PYNATIVE_MODE, device_target="CPU")
    one_step, batches = build_training(Namespace(steps=2, net="mlp"))
    batch = next(batches)
    one_step(*batch)
    enable_op_range(None)
    monitor, pacing = Monitor(cfg_path=folder, output_path=output, poll_interval=1), Pacing()
    if way == "callback":
        arrays = tuple(each.asnumpy() for each in batch)
        data = ms.dataset.GeneratorDataset([arrays] * 50_000, ["x", "y"], shuffle=False)
        ms.Model(one_step).train(1, data, callbacks=[monitor, pacing], dataset_sink_mode=False)
        return
    while not pacing.wait():
        # A step that is late and not recorded skips its work.
        if monitor._profiler or time.monotonic() < pacing.due + STEP_SECONDS:
            one_step(*batch).asnumpy()
        monitor.step()


if __name__ == "__main__":
    main(*sys.argv[1:])
