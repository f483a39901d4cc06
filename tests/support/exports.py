"""Small exports, as torch_npu writes them."""

KERNELS = """\
Step Id,Name,Type,Accelerator Core,Start Time(us),Duration(us)
4,MatMul,MatMulV2,AI_CORE,1750000000000000.125\t,10.500
4,hcom_receive__128_0_1,hcom_receive_,HCCL,1750000000000050.125\t,20.000
4,Gelu,Gelu,AI_VECTOR_CORE,1750000000000100.125\t,20.0
"""


def trace_events(steps, first=1):
    """Each step takes 1 ms, and its one kernel 0.3 ms. The names of the processes come last."""

    def events(name, pid, offset, dur, args, **more):
        for step in range(first, first + steps):
            ts = f"{1_750_000_000_000_000 + step * 1000 + offset}.000"
            yield {
                "ph": "X",
                "name": name.format(step),
                "pid": pid,
                "tid": 5,
                "ts": ts,
                "dur": dur,
                "args": args(step),
                **more,
            }

    processes = {1: "Python", 2048: "CANN", 2080: "Ascend Hardware"}
    return [
        *events("ProfilerStep#{}", 1, 0, 1000, lambda _: {}, cat="cpu_op"),
        *events("aten::mm", 1, 100, 50, lambda _: {"Input Dims": "2,3;\r\n3,4"}, cat="cpu_op"),
        *events("Node@launch", 2048, 110, 10, lambda step: {"item_id": "MatMul", "connection_id": step}),
        *events(
            "MatMul", 2080, 200, 300, lambda step: {"Task Type": "AI_CORE", "Task Id": step, "connection_id": step}
        ),
        *({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}} for pid, name in processes.items()),
    ]
