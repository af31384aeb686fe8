"""A fake accelerator. It computes on the CPU, and raises where CUDA would.

It raises for an operation that mixes devices and, under deterministic algorithms, for one that has no deterministic
CUDA kernel. It has a separate random generator. Importing this module registers the device with torch permanently, so
import it only in a subprocess.
"""

import functools
import traceback
from contextlib import contextmanager, nullcontext

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "mockdevice"
# The stack trace and message of each violation, recorded even if the caller catches the error.
violations = []

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
# From the documentation of `torch.use_deterministic_algorithms`.
_NEVER_DETERMINISTIC = (
    "_adaptive_avg_pool2d_backward",
    "_adaptive_avg_pool3d_backward",
    "_ctc_loss_backward",
    "adaptive_max_pool2d_backward",
    "avg_pool3d_backward",
    "fractional_max_pool2d_backward",
    "fractional_max_pool3d_backward",
    "grid_sampler_2d_backward",
    "grid_sampler_3d_backward",
    "histc",
    "max_unpool2d",
    "max_unpool3d",
    "put",
    "put_",
    "reflection_pad1d_backward",
    "reflection_pad2d_backward",
    "reflection_pad3d_backward",
    "upsample_bicubic2d_backward",
    "upsample_bilinear2d_backward",
    "upsample_linear1d_backward",
    "upsample_trilinear3d_backward",
)


class DeviceModule:
    """`torch.mockdevice`, the counterpart of `torch.cuda`."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def manual_seed_all(self, seed):
        # As on CUDA, the random stream differs from the CPU's for the same seed.
        self.generator.manual_seed(seed ^ 0x5EED)

    @contextmanager
    def use_generator(self):
        """CPU kernels draw from the CPU's generator, so it holds this device's state while one runs."""
        cpu_state = torch.get_rng_state()
        torch.set_rng_state(self.get_rng_state())
        try:
            yield
        finally:
            self.set_rng_state(torch.get_rng_state())
            torch.set_rng_state(cpu_state)


module = DeviceModule()
_setup_privateuseone_for_python_backend(NAME, module)
# Autograd would start a thread for the device, which a device written in Python cannot serve.
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device(NAME, 0)


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        """There is nothing to set up, but `CPUAccelerator.setup_device` raises for a non-CPU device."""


class DeviceTensor(torch.Tensor):
    """A tensor on the fake accelerator. Its values are in `host`, a CPU tensor with the same layout."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = cls._make_wrapper_subclass(cls, host.shape, device=DEVICE, **layout)
        tensor.host = host
        return tensor

    @property
    def data(self):
        return super().data

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    def tolist(self):
        return self.host.tolist()

    def __repr__(self):
        return f"{self.host!r} on {NAME}"

    def __reduce_ex__(self, protocol):
        """It is saved as a CPU tensor, which any process can load."""
        return self.host.__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # Inference mode dispatches composite operations such as `cross_entropy`. The checks need them decomposed.
        if torch.is_inference_mode_enabled() and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        named_arguments = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
        _check_devices(op, named_arguments)
        if torch.are_deterministic_algorithms_enabled() and not _is_deterministic(op, named_arguments):
            _report_violation(f"{op} does not have a deterministic implementation on CUDA.")
        return _run_on_host(op, args, kwargs)


def _report_violation(message):
    violations.append("".join(traceback.format_stack(limit=12)[:-2]) + message)
    # Raising inside a backward pass on a Python backend aborts the process, so the error is deferred.
    if torch._C._current_graph_task_id() == -1:
        raise RuntimeError(message)


def _raise_deferred_violations(autograd_function):
    @functools.wraps(autograd_function)
    def wrapper(*args, **kwargs):
        previous_count = len(violations)
        result = autograd_function(*args, **kwargs)
        if len(violations) > previous_count:
            raise RuntimeError(violations[previous_count].splitlines()[-1])
        return result

    return wrapper


torch.autograd.backward, torch.autograd.grad = map(
    _raise_deferred_violations, (torch.autograd.backward, torch.autograd.grad)
)


def _check_devices(op, named_arguments):
    name = op.overloadpacket.__name__
    if named_arguments.get("generator") is not None:
        _report_violation(f"Expected a generator on {NAME} for {op}, but got one on the CPU.")
    for argument in op._schema.arguments:
        if name == "copy_" or (name in _INDEXING and argument.name == "indices"):
            continue
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        for value in tree_leaves(named_arguments.get(argument.name)):
            # A CPU tensor with no dimensions may be read as a number.
            if type(value) in (torch.Tensor, torch.nn.Parameter) and (value.ndim > 0 or is_written):
                _report_violation(
                    f"Expected all tensors to be on the same device, but `{argument.name}` of {op} is on the CPU."
                )


def _is_deterministic(op, named_arguments):
    name = op.overloadpacket.__name__
    if name == "bincount":
        return named_arguments.get("weights") is None
    if name == "nll_loss2d_forward":
        return named_arguments["reduction"] == 0
    if name in ("median", "nanmedian"):
        return "dim" not in named_arguments
    if name in ("scatter_reduce", "scatter_reduce_"):
        return named_arguments["reduce"] != "prod"
    return name not in _NEVER_DETERMINISTIC


def _run_on_host(op, args, kwargs):
    input_tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
    owners = {id(getattr(tensor, "host", tensor)): tensor for tensor in input_tensors}
    is_output_on_device = kwargs.get("device") is None or kwargs["device"].type == NAME
    if "device" in kwargs:
        kwargs = kwargs | {"device": torch.device("cpu")}
    args, kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.host, (args, kwargs))
    with module.use_generator() if torch.Tag.nondeterministic_seeded in op.tags else nullcontext():
        result = op(*args, **kwargs)

    def wrap_output(host):
        if op._schema.is_mutable and id(host) in owners:
            return _sync_layout_with_host(owners[id(host)])
        if op.is_view:
            # A view is an inference tensor exactly when its base is.
            with torch.inference_mode(input_tensors[0].is_inference()):
                return DeviceTensor(host)
        return DeviceTensor(host) if is_output_on_device else host

    return tree_map_only(torch.Tensor, wrap_output, result)


def _sync_layout_with_host(tensor):
    """Copy the layout of `tensor.host`, which an in-place or `out=` operation may have resized."""
    if isinstance(tensor, DeviceTensor) and (tensor.shape, tensor.stride()) != (
        tensor.host.shape,
        tensor.host.stride(),
    ):
        tensor.data = DeviceTensor(tensor.host)
    return tensor


# Torch builds every other way of making a tensor on a device from these three.
def _empty(size, dtype=None, memory_format=None, **_):
    return DeviceTensor(torch.empty(size, dtype=dtype, memory_format=memory_format or torch.contiguous_format))


def _empty_strided(size, stride, dtype=None, **_):
    return DeviceTensor(torch.empty_strided(size, stride, dtype=dtype))


def _copy_from(source, destination, non_blocking=False):
    getattr(destination, "host", destination).copy_(getattr(source, "host", source))
    return destination


_kernels = torch.library.Library("aten", "IMPL")
for _name, _kernel in {
    "empty.memory_format": _empty,
    "empty_strided": _empty_strided,
    "_copy_from": _copy_from,
}.items():
    _kernels.impl(_name, _kernel, "PrivateUse1")
