"""`device`, `cuda`, `amp` and `backends`, which claim no GPU, but use one that is named."""

from __future__ import annotations

from abc import ABC
from dataclasses import dataclass
from typing import Any

from needle.autograd.precision import Precision
from needle.autograd.precision import autocast as NeedleAutocast
from needle.backend import Device, devices
from needle.backend.dtypes import float32
from needle.torch.absent import lacks, namespace
from needle.torch.dtypes import bfloat16, float16


@dataclass(frozen=True, init=False)
class device(ABC):
    """`device("cpu")` is needle's default backend, and `device("cuda:0")` a GPU, as a tensor names
    it. Any other is only a name, and of those only `device("cuda")` can be used.
    """

    type: str
    index: int | None

    def __new__(cls, type: Any, index: int | None = None) -> Any:
        if not isinstance(type, int | str):
            return type
        name, _, number = (f"cuda:{type}" if isinstance(type, int) else type).partition(":")
        if name == "cpu":
            return devices.device()
        index = int(number) if number else index
        if name == "cuda" and index is not None:
            return devices.cuda(index)
        self = super().__new__(cls)
        vars(self).update(type=name, index=index)
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.type, self.index

    def __repr__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"


device.register(Device)


def usable(name: Any) -> Device | None:
    """The backend that a `device=` argument stands for."""
    if name is None or type(name) is Device:
        return name
    if isinstance(found := device(name), Device) or found.type == "cuda":
        return devices.device(str(found))
    raise RuntimeError(f"cannot use the device {found}: needle has only 'cpu' and 'cuda'")


class autocast(NeedleAutocast):
    """On the CPU, needle's `autocast`, whose results stay float32. On a GPU it does nothing."""

    def __init__(
        self, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
    ) -> None:
        if device_type == "cpu" and enabled and dtype == float16:
            raise NotImplementedError(lacks("torch.autocast to float16") + "; use bfloat16")
        super().__init__(enabled and (dtype is None or dtype == bfloat16))
        if device_type != "cpu":
            self.fields.clear()


def set_float32_matmul_precision(precision: str) -> None:
    """With "medium", products are as under `autocast`, in all threads."""
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"the precision is 'highest', 'high' or 'medium', not {precision!r}")
    Precision.bfloat16 = precision == "medium"


class GradScaler:
    """Scales by 1, which is all that float32 needs."""

    def __init__(self, device: str = "cuda", *, enabled: bool = True, **scaling: Any) -> None:
        if enabled and device == "cpu":
            raise NotImplementedError(lacks("a GradScaler for float16"))

    def scale(self, outputs: Any) -> Any:
        return outputs

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        return optimizer.step(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass

    def is_enabled(self) -> bool:
        return False

    def unscale_(self, optimizer: Any) -> None:
        pass

    def update(self, new_scale: Any = None) -> None:
        pass


class CudaGradScaler(GradScaler):
    def __init__(self, *, enabled: bool = True, **scaling: Any) -> None:
        super().__init__("cuda", enabled=enabled)


def _cuda_autocast(enabled: bool = True, **options: Any) -> autocast:
    return autocast("cuda", enabled=enabled, **options)


def _false(*args: Any, **kwargs: Any) -> bool:
    return False


def _device_count() -> int:
    return 0


def _current_accelerator(check_available: bool = False) -> None:
    return None


def _for_each_gpu(*args: Any) -> None:
    """Does nothing: a GPU draws from the default generator, and CuPy manages its memory."""


def _synchronize(device: Any = None) -> None:
    """Wait for the GPU, which runs its work in order, by reading a new value from it."""
    gpu = devices.device(usable("cuda" if device is None else device))
    gpu.download(gpu.full((), 0, float32))


_no_devices = {"is_available": _false, "device_count": _device_count}
_seeds = {"manual_seed": _for_each_gpu, "manual_seed_all": _for_each_gpu}

amp = namespace("amp", autocast=autocast, GradScaler=GradScaler)
accelerator = namespace("accelerator", current_accelerator=_current_accelerator, **_no_devices)
cuda = namespace(
    "cuda", "FloatTensor", "LongTensor", "current_device", "set_device",
    amp=namespace("cuda.amp", autocast=_cuda_autocast, GradScaler=CudaGradScaler),
    is_bf16_supported=_false, empty_cache=_for_each_gpu, synchronize=_synchronize,
    **_no_devices, **_seeds,
)  # fmt: skip
mps = namespace("mps", **_no_devices)
xpu = namespace("xpu", **_no_devices)
# Programs assign GPU settings here, which have no effect.
backends = namespace(
    "backends",
    cuda=namespace("backends.cuda", is_built=_false, matmul=namespace("backends.cuda.matmul")),
    cudnn=namespace(
        "backends.cudnn", is_available=_false, enabled=False, benchmark=False, deterministic=False
    ),
    mps=namespace("backends.mps", is_available=_false, is_built=_false),
)
distributed = namespace(
    "distributed", "all_reduce", "barrier", "destroy_process_group", "get_rank", "get_world_size",
    "init_process_group", is_available=_false, is_initialized=_false,
)  # fmt: skip
onnx = namespace("onnx", "export")
