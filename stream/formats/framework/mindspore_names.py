"""The names behind the indexes in MindSpore 2.6+ records, spelt as MindSpore's own traces spell them."""

from collections.abc import Sequence

MODULES = "Default GraphExecutorPy RuntimeFramework PynativeFramework Kernel Python Capture Other".split()
STAGES = "Default Python Capture RunGraph RunGrad RunOp Asnumpy CompileGradGraph WaitPipeline SyncStream".split()
EVENTS = """
    Default KernelInfer KernelResize KernelInferAndResize KernelLaunch KernelLaunckCallback KernelUpdate
    KernelPrepareData GraphLaunch InputProcess OutputProcess WaitTaskFinish PreLaunch PostLaunch SendOutput MemoryAlloc
    MemoryFree CopyData StreamSync ProcessMultiStream WaitKernelsInferFinish WaitKernelsResizeFinish
    WaitKernelsLaunchFinish KernelInferInner KernelInferDataSync KernelResizeInner KernelLaunchInner
    BackendGraphRunInner RunOp PyNativeFrontendTask PyNativeBackendTask PyNativeDeviceTask PyNativeLaunchTask
    PyNativeBpropTask Wait PyNativeGilAcquire PyNativeCast PyNativeInfer PyNativeOpCompile PyNativeGradExpander
    PyNativeGradUpdateSens PyNativeGradClearTopCell PyNativeGradClearAutoGradCell PyBoostInferOutput
    PyBoostInferByOpDef PyBoostCreateOutputTensor PyBoostDeviceTask PyBoostMallocInput PyBoostMallocOutput
    PyBoostLaunchAclnn PyBoostLaunchAtb PyNativeNewGraph PyNativeEndGraph PythonObserved CaptureRunGraph
    CaptureProcess CaptureCompile CaptureGuard AclnnHitCacheStage1 AclnnHitCacheStage2 AclnnMissCacheStage1
    AclnnMissCacheStage2 AclnnUpdateAddress AclnnRunOp RunExpanderFunc EmitOp Execute ReleaseResource NativeFunc
""".split()

# 2.6.0 lacks one event, so its later indexes are one lower. Only a step mark shows that, after the step's other
# records; until a name is read, those events are therefore kept as private-use characters.
FIRST_SHIFTED = EVENTS.index("PyBoostLaunchAtb")
MARK_EVENT_IN_2_6_0 = EVENTS.index("PythonObserved") - 1
_PLACEHOLDER = 0xF0000

SHORT_NAME, FULL_NAME, MODULE_TEXT, EVENT_TEXT = 13, 14, 15, 16


def late_events(is_2_6_0: bool) -> dict[int, str]:
    return {_PLACEHOLDER + index: _entry(EVENTS, index + is_2_6_0) for index in range(FIRST_SHIFTED, len(EVENTS))}


def display_name(
    fields: dict[int, str], module: int, event: int, stage: int, by_text: bool, is_stage: bool, is_frame: bool
) -> str:
    short, full = fields.get(SHORT_NAME, ""), fields.get(FULL_NAME, "")
    if is_frame:
        return short
    if by_text:
        return f"{fields.get(MODULE_TEXT, '')}::{fields.get(EVENT_TEXT, '')}::{short}"
    if is_stage:
        return _entry(STAGES, stage)
    if short == "flow":
        return full
    event_name = chr(_PLACEHOLDER + event) if FIRST_SHIFTED <= event < len(EVENTS) else _entry(EVENTS, event)
    return f"{_entry(MODULES, module)}::{event_name}::{full}"


def _entry(names: Sequence[str], index: int) -> str:
    return names[index if index < len(names) else 0]
