"""Device, precision and process group of a job."""

import os
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch

from .errors import InputError, ResourceError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
T = TypeVar("T")
_JOB_LOCK = threading.RLock()
_JOB_MEMO: ContextVar[dict[Hashable, Any]] = ContextVar("job_memo")


@dataclass(frozen=True)
class Hardware:
    """The device and precision of this process, and its process group in a distributed job."""

    device: torch.device
    precision: str
    group: Any = None
    """An `accelerate.Accelerator` under torchrun or `accelerate launch`."""

    @classmethod
    def select_device(cls, device: str = "auto", precision: str = "auto") -> "Hardware":
        """Resolve the device and precision settings, and join the process group of a distributed job.

        Args:
            device: A torch device, or "auto" for the available accelerator. In a distributed job, each rank
                uses the device of its local rank.
            precision: A key of `DTYPES`, or "auto" for half precision where the device supports it natively.

        Returns:
            The hardware of this process.

        Raises:
            InputError: `device` is invalid or not available.
        """
        default_device = _get_default_device()
        try:
            selected = default_device if device == "auto" else torch.device(device)
            # Before a rank has selected its own GPU, an allocation would create a context on GPU 0.
            if not (_is_distributed() and selected.type == default_device.type):
                torch.empty(1, device=selected)
        except (RuntimeError, AssertionError, ImportError):
            raise InputError(f"The device {device!r} is not available here. Try {default_device}.") from None
        group = None
        if _is_distributed():
            group = create_accelerator(selected)
            selected = torch.device("cpu") if selected.type == "cpu" else group.device
        return cls(selected, _select_precision(selected) if precision == "auto" else precision, group)

    @property
    def rank(self) -> int:
        return self.group.process_index if self.group else 0

    @property
    def process_count(self) -> int:
        return self.group.num_processes if self.group else 1

    @property
    def tolerance(self) -> float:
        """The relative difference allowed between two runs of the same model."""
        return 1e-3 if self.precision == "fp32" else 3e-2

    def autocast(self) -> AbstractContextManager[Any]:
        """Return an autocast context for `precision`, which leaves the weights' dtype unchanged.

        The weight cache is disabled: torch clears it only when the outermost autocast block exits, which is
        the one in `isolate_torch_state`, so cached weights would be stale after an optimizer step.
        """
        dtype = None if self.precision == "fp32" else DTYPES[self.precision]
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None, cache_enabled=False)

    def split_between_processes(self, work: Sequence[T]) -> Sequence[T]:
        """Return this rank's round-robin subset of `work`, which must be the same on all ranks."""
        return work[self.rank :: self.process_count]

    def broadcast_object(self, value: T) -> T:
        """Return the `value` of rank 0 on every rank."""
        if not self.group:
            return value
        from accelerate.utils import broadcast_object_list

        return broadcast_object_list([value])[0]

    def wait_for_everyone(self) -> None:
        """Block until all ranks reach this call."""
        if self.group:
            self.group.wait_for_everyone()


def _get_default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def _is_distributed() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def create_accelerator(device: torch.device, **options: Any) -> Any:
    """Return an `accelerate.Accelerator` for the type of `device`, constructed with `options`."""
    from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs

    # By default, DDP overwrites the batch-norm statistics of every rank with those of rank 0.
    ddp_kwargs = DistributedDataParallelKwargs(broadcast_buffers=False, find_unused_parameters=True)
    # A process may wait for hours while another finishes a shard, or waits for another run's lock.
    process_group_kwargs = InitProcessGroupKwargs(
        backend="gloo" if device.type == "cpu" else None, timeout=timedelta(days=30)
    )
    handlers = [ddp_kwargs, process_group_kwargs] if _is_distributed() else []
    return Accelerator(cpu=device.type == "cpu", kwargs_handlers=handlers, **options)


def _select_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # Emulated bf16 is about ten times slower than fp32 on a CPU.
    has_native_bf16 = hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get(
        "avx512_bf16"
    )
    return "bf16" if device.type == "cpu" and has_native_bf16 else "fp32"


@contextmanager
def explain_out_of_memory(advice: str) -> Iterator[None]:
    """Convert out-of-memory errors to `ResourceError`. `advice` names the setting to change."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        has_memory_message = re.search("out of memory|can't allocate memory|not enough memory", str(error))
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or has_memory_message:
            raise ResourceError(f"Out of memory. {advice}") from error
        raise


@contextmanager
def isolate_autograd_state() -> Iterator[None]:
    """Run independently of the caller's grad mode and autocast. Other threads are not affected."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast(_get_default_device().type, enabled=False),
    ):
        yield


@contextmanager
def isolate_torch_state() -> Iterator[None]:
    """Run a job independently of the caller's grad mode, autocast and CPU random state, and restore them.

    A lock serializes jobs, because threads share torch's default generator and may share a prior.
    """
    with _JOB_LOCK, isolate_autograd_state(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        token = _JOB_MEMO.set(_JOB_MEMO.get({}))
        try:
            yield
        finally:
            _JOB_MEMO.reset(token)


def memoize_per_job(key: Hashable, compute: Callable[[], T]) -> T:
    """Cache a value until the outermost `isolate_torch_state` block exits. Models may change after that.

    Args:
        key: The cache key.
        compute: Computes the value if it is not cached, or if no job is running.

    Returns:
        The cached or computed value.
    """
    memo = _JOB_MEMO.get({})
    if key not in memo:
        memo[key] = compute()
    return memo[key]
