"""From what is known of an attempt's end to its cause, and advice for the causes we know.

Only here are other libraries' error texts read. What they show is passed on in the Outcome.
"""

import re

from msgspec import Struct
from msgspec.structs import replace

from gpusched._model.messages import Ended, Result, without_result
from gpusched._model.outcome import Cause, Outcome, failure
from gpusched._model.units import show_duration


class Halt(Struct, frozen=True):
    """The scheduler's reason for ending an attempt."""

    cause: Cause
    message: str
    at: float  # monotonic


_OPEN_CAUSES = ("exception", "exit", "signal")  # the text of the error may tell more

_DEVICE_FAULT = re.compile(
    r"CUDA error|CUDA_ERROR_|cudaError[A-Z]|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_|\[CUDA\]"
    r"|(?i:cuda failure)|No CUDA GPUs are available|CUDA (unknown error|driver initialization)"
)
_PROGRAM_FAULT = re.compile(r"invalid device ordinal|device-side assert")


_HOST_OOM = re.compile(
    r"DefaultCPUAllocator|_ArrayMemoryError|ArrowMemoryError"
    r"|OOM when allocating .*device:CPU:\d+ by allocator"  # TensorFlow
    r"|java\.lang\.OutOfMemoryError|ray\.exceptions\.OutOfMemoryError"
)
_GPU_OOM = re.compile(
    # CUDA's own words, as torch, Triton, NCCL, TensorRT, LightGBM and llama.cpp pass them on.
    r"(?i:(?<![a-z])(cuda(?![-/.])|cuMem).{0,40}out of memory)"
    r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    r"|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_ALLOC_FAILED|CU(FFT|RAND_STATUS)_ALLOC(ATION)?_FAILED"
    r"|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"
    # torch asks NVML for the text of its error, which a MIG instance refuses.
    r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED at\s+\S*CUDACachingAllocator"
    r"|Memory allocation error on worker"  # XGBoost
    r"|TOutOfMemoryError|cuda_lib/memory_pool\S* Error: Out of memory"  # CatBoost
    r"|not enough memory for tree-ctrs"
    r"|CL_MEM_OBJECT_ALLOCATION_FAILURE|Memory Object Allocation Failure"  # LightGBM on OpenCL
    r"|bad_alloc: (out_of_memory|CUDA error|RMM failure)|rmm::out_of_memory"  # cuDF, cuML
    r"|Requested amount of GPU memory .* could not be allocated"  # TensorRT
    r"|Error Code 2: OutOfMemory"
    r"|No available memory for the cache blocks|larger than the available KV cache memory"  # vLLM
    r"|is less than desired GPU memory utilization"
    r"|Out of memory error on GPU"  # Paddle
    r"|(failed|unable) to allocate CUDA\d+ buffer"  # llama.cpp
    r"|Failed to allocate \d+ bytes on device 'cuda"  # Warp
)
# These libraries use the same words for whichever device they compute on.
_EITHER_OOM = re.compile(
    r"\bOutOfMemoryError\b|Out of memory allocating"  # torch, CuPy
    r"|OOM when allocating|Out of memory while trying to allocate"  # TensorFlow, XLA
    r"|ResourceExhaustedError.*(?i:memory)|^\W*failed to allocate memory$"
    r"|Dst tensor is not initialized"
    r"|RESOURCE_EXHAUSTED:.*(?i:out of memory|failed to allocate)"  # JAX
    r"|Failed to allocate memory for requested buffer"  # ONNX Runtime
    r"|Available memory of \d+ is smaller than requested bytes",
    re.MULTILINE,
)
# Last, since RMM and Paddle raise these for a GPU's memory too.
_ANY_ALLOCATION = re.compile(r"^(builtins\.)?MemoryError|std::bad_alloc", re.MULTILINE)


# What CUDA's libraries say when there is no memory left to start in, among other times.
_MAYBE_MEMORY = re.compile(
    r"(CUBLAS|CUDNN|CUSOLVER)_STATUS_(NOT_INITIALIZED|INTERNAL_ERROR|NOT_SUPPORTED)"
    r"|busy or unavailable|(?i:could not create cudnn handle|failed to get convolution algorithm)"
    r"|DNN library initialization failed|unable to find an? (engine|valid cuDNN algorithm)"
)

_ADVICE = [
    (
        r"invalid device ordinal|Attempting to deserialize object on CUDA device [1-9]",
        "A trial sees only its own GPU, as cuda:0. Use gpusched.current().device, not a number.",
    ),
    (
        r"environment variable (RANK|WORLD_SIZE) expected, but not set",
        "torch.distributed needs one process for each GPU. Add --ddp (ddp=True).",
    ),
    (
        r"EADDRINUSE|server socket has failed to listen",
        "Leave MASTER_PORT as it is: each trial has its own. With --ddp, start no further ranks.",
    ),
    (
        r"ProcessExitedException: process \d+ terminated with exit code",
        "The rank's own error is in the output. A script that spawns ranks needs its search "
        'under `if __name__ == "__main__":`.',
    ),
    (
        r"Cannot re-initialize CUDA in forked subprocess",
        "CUDA was started before a fork. Use --start-method forkserver.",
    ),
    (
        r"CUDNN_STATUS_(NOT_INITIALIZED|INTERNAL_ERROR)|(Could not create|Failed to get) "
        r"(cudnn handle|convolution algorithm)|DNN library (is not found|initialization failed)",
        "cuDNN could not start: the GPU is short of memory, or cuDNN does not match the framework.",
    ),
    (
        r"driver on your system is too old|driver version is insufficient|InsufficientDriver"
        r"|INSUFFICIENT_DRIVER|unsupported toolchain|UNSUPPORTED_PTX_VERSION",
        "The NVIDIA driver is older than the library's CUDA. Update the driver, or install a "
        "build for the CUDA version that `nvidia-smi` shows.",
    ),
    (
        r"no kernel image is available|NoKernelImageForDevice|NO_BINARY_FOR_GPU"
        r"|invalid device function|is not compatible with the current PyTorch"
        r"|CUDA_ERROR_INVALID_PTX|_STATUS_ARCH_MISMATCH|Unsupported gpu architecture",
        "The library was not built for this model of GPU. Install a build that covers its "
        "compute capability, or leave the GPU out with --gpus.",
    ),
    (
        r"forward compatibility was attempted|unsupported display driver / cuda driver"
        r"|(?i:driver/library version mismatch)|SYSTEM_DRIVER_MISMATCH",
        "The NVIDIA library and kernel module differ in version. Reboot after a driver upgrade, "
        "and keep CUDA's compat folder off LD_LIBRARY_PATH.",
    ),
    (
        r"system not yet initialized|CUDA_ERROR_SYSTEM_NOT_READY",
        "The GPUs' NVSwitch is not ready. Ask the administrator to start nvidia-fabricmanager.",
    ),
    (
        r"lib(cu(da|blas|dnn|fft|rand|solver|sparse|pti)|nccl|nvrtc|nvJitLink)\S*: cannot open",
        "A CUDA library is missing. Install the framework with its CUDA packages, or load the "
        "CUDA module that it was built for.",
    ),
    (
        r"out of resource: shared memory",
        "The kernel's blocks are too large for this model of GPU. Use smaller or fewer of them.",
    ),
    (
        r"illegal memory access|device-side assert|CUDA_ERROR_ILLEGAL_ADDRESS|misaligned address",
        "A kernel failed, often on an index or a size. CUDA reports it late: replay the trial "
        "with CUDA_LAUNCH_BLOCKING=1 to see the line.",
    ),
    (
        r"not compiled with CUDA enabled",
        "This build of PyTorch has no CUDA. Install one that has, or use --cpu-slots.",
    ),
    (
        r"No module named",
        "Install it for the interpreter that trials use, which `gpusched doctor` shows.",
    ),
    (
        r"out of shared memory|insufficient shared memory|shared memory\(shm\)",
        "/dev/shm is too small for the DataLoader's workers. In Docker, raise --shm-size.",
    ),
    (
        r"No space left on device|Disk quota exceeded",
        "A disk is full. Free some space; --keep-checkpoints N bounds what checkpoints take.",
    ),
    (
        r"(?ms)^usage: .*: error: |FATAL Flags parsing error",
        "An argument parser exited. Give the script's arguments after `--`.",
    ),
]
_ADVICE_BY_CAUSE: dict[Cause | None, str] = {
    "gpu-oom": "Use a smaller batch or model; --prune-on oom steers the sampler away.",
    "host-oom": "Run fewer trials at once, or load less data in each.",
    "timeout": "Raise --trial-timeout; --prune-on timeout steers the sampler away.",
}


def conclude(
    result: Result | None,
    ended: Ended,
    halt: Halt | None,
    timeout: float | None,
    on_gpu: bool = True,
) -> Outcome:
    """Decides the outcome. A result counts only if it came before the attempt was told to end."""
    if ended.timed_out_at is not None and (halt is None or ended.timed_out_at < halt.at):
        limit = show_duration(timeout or 0)
        halt = Halt("timeout", f"timed out after {limit}", ended.timed_out_at)
    if result is not None and (halt is None or result.at < halt.at):
        outcome, evidence = result.outcome, result.errors
        if outcome.cause in ("exit", "signal"):
            evidence += "\n" + _last_lines(ended.output_tail)
    elif halt is not None:
        outcome, evidence = failure(halt.cause, halt.message, ended.stacks), ""
    else:
        outcome, evidence = without_result(ended), _last_lines(ended.output_tail)
    return outcome if outcome.state != "FAIL" else _diagnose(outcome, evidence, on_gpu)


def _last_lines(output: str) -> str:
    return "\n".join(output.splitlines()[-20:])


def _diagnose(outcome: Outcome, evidence: str, on_gpu: bool) -> Outcome:
    if outcome.cause in _OPEN_CAUSES:
        outcome = replace(outcome, cause=_out_of_memory(evidence, on_gpu) or outcome.cause)
    if outcome.cause in _OPEN_CAUSES:
        is_cuda_error = _DEVICE_FAULT.search(evidence) and not _PROGRAM_FAULT.search(evidence)
        outcome = replace(
            outcome,
            may_lack_memory=bool(_MAYBE_MEMORY.search(evidence)),
            may_be_gpu_fault=bool(is_cuda_error),
        )
    known = next((advice for pattern, advice in _ADVICE if re.search(pattern, evidence)), None)
    return replace(outcome, advice=known or _ADVICE_BY_CAUSE.get(outcome.cause, outcome.advice))


def _out_of_memory(evidence: str, on_gpu: bool) -> Cause | None:
    if _HOST_OOM.search(evidence):
        return "host-oom"
    if _GPU_OOM.search(evidence):
        return "gpu-oom"
    if _EITHER_OOM.search(evidence):
        return "gpu-oom" if on_gpu else "host-oom"
    return "host-oom" if _ANY_ALLOCATION.search(evidence) else None
