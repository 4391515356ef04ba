"""Asks the NVML process, with a time limit, and says what its errors mean to a user."""

import os
import selectors
import subprocess
import threading
from contextlib import suppress

import msgspec

from gpusched._model.devices import Inventory
from gpusched._model.errors import SetupError
from gpusched._model.interpreter import python_command
from gpusched._model.units import parse_duration, show_duration

_DEFAULT_LIMIT = 20.0  # without persistence mode, NVML takes a second or two per GPU to start
_DRIVER_TRACES = ("/proc/driver/nvidia/version", "/dev/nvidiactl")


_LIBRARY_NOT_FOUND = 12

_REMEDIES = {
    4: "This user has no permission to use the NVIDIA driver. Check the owner and mode of "
    "/dev/nvidia*, and this user's groups.",
    9: "The NVIDIA kernel module is not loaded. Load it (sudo modprobe nvidia) or reboot, and "
    "check that no CUDA stubs folder is on LD_LIBRARY_PATH.",
    _LIBRARY_NOT_FOUND: "The NVIDIA driver's library, libnvidia-ml.so.1, was not found. Install "
    "the driver or, in a container, start it with --gpus all.",
    18: "The NVIDIA library and kernel module differ in version, as after a driver upgrade. "
    "Reboot the machine.",
    28: "The NVIDIA driver found no GPU. Check that `lspci` lists one.",
    999: "The NVIDIA driver gives no reason. A container can lose its GPUs when the host runs "
    "`systemctl daemon-reload`: recreate the container.",
}


class Answer(msgspec.Struct):
    """One reply of the NVML process."""

    inventory: Inventory | None = None
    cuda_uuids: tuple[str, ...] | None = None
    error_code: int | None = None
    error: str = ""

    def explanation(self) -> str:
        remedy = _REMEDIES.get(self.error_code or 0, "See whether `nvidia-smi` works.")
        return f"Could not look at the GPUs: NVML failed ({self.error}). {remedy}"


class ProbeError(SetupError):
    """NVML failed or hung. This says nothing about whether a GPU is free."""


class NoDriver(ProbeError):
    """The machine has no trace of an NVIDIA driver."""


def _time_limit() -> float:
    text = os.environ.get("GPUSCHED_NVML_TIMEOUT", _DEFAULT_LIMIT)
    try:
        return parse_duration(text)
    except ValueError as reason:
        raise SetupError(f"GPUSCHED_NVML_TIMEOUT={text!r} {reason}.") from None


class Probe:
    """Starts and asks the NVML process. Its calls block, so make them off the event loop."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self.limit = _time_limit()
        self._closed = False

    def inventory(self) -> Inventory:
        answer = self._ask(b"inventory\n")
        if answer.inventory is not None:
            return answer.inventory
        absent = answer.error_code == _LIBRARY_NOT_FOUND
        if absent and not any(map(os.path.exists, _DRIVER_TRACES)):
            raise NoDriver(answer.explanation())
        raise ProbeError(answer.explanation())

    def visible_to_cuda(self) -> tuple[str, ...] | None:
        try:
            return self._ask(b"cuda\n").cuda_uuids
        except ProbeError:
            return None
        finally:
            with self._lock:
                self._discard()  # it has started CUDA

    def abort(self) -> None:
        """Wakes a thread that waits for an answer. Does not block."""
        self._closed = True
        if process := self._process:
            process.kill()

    def close(self) -> None:
        self.abort()
        with self._lock:
            self._discard()

    def _discard(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(subprocess.TimeoutExpired, OSError):
                process.communicate(timeout=1)

    def _ask(self, question: bytes) -> Answer:
        with self._lock:
            if self._closed:
                raise ProbeError("The NVML process has been closed.")
            try:
                return msgspec.json.decode(self._exchange(question), type=Answer)
            except TimeoutError:
                fault = f"gave no answer in {show_duration(self.limit)}"
            except (OSError, msgspec.DecodeError):
                fault = "crashed the process that asked it"
            self._discard()
        raise ProbeError(
            f"Could not look at the GPUs: NVML {fault}. A GPU or the driver may be hung; see "
            "whether `nvidia-smi` works. GPUSCHED_NVML_TIMEOUT sets the time limit."
        )

    def _exchange(self, question: bytes) -> bytes:
        process = self._process = self._process or subprocess.Popen(
            python_command("gpusched._devices.nvml"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        os.write(process.stdin.fileno(), question)
        with selectors.PollSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ)
            if not selector.select(self.limit):
                raise TimeoutError
        return process.stdout.readline()
