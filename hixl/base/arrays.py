"""Converts between NumPy arrays and the arrays of other libraries, without a copy."""

import importlib
import sys
from collections.abc import Callable
from functools import cache, lru_cache, wraps
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from hixl import _native
from hixl.errors import UsageError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
_P = ParamSpec("_P")
_R = TypeVar("_R")

_NOT_ARRAYS = (int, float, list, tuple, np.generic)
_ML_DTYPES = ("bfloat16", "float8_", "float6_", "float4_", "int4", "uint4", "int2", "uint2")

# NumPy's DLPack code lacks these dtypes, so they pass through it as unsigned integers of the same
# width. The keys are DLPack's type codes.
_DLPACK_UNSIGNED = 1
_DLPACK_EXTRAS = {
    4: "bfloat16",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_DLPACK_CODES = {name: code for code, name in _DLPACK_EXTRAS.items()}


class Viewable:
    """The base of hixl's own array classes. `as_array` just calls their `numpy`."""

    def numpy(self) -> Array:
        raise NotImplementedError


class RawMemory:
    """Bytes at an address, for `np.asarray`. Every view keeps this object and its `owner` alive."""

    def __init__(self, address: int, nbytes: int, writable: bool, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, not writable),
        }


def memory_at(address: int, nbytes: int, *, writable: bool = True, owner: object = None) -> Array:
    """View raw memory as bytes. Without an `owner`, the caller must keep the memory valid."""
    return np.asarray(RawMemory(address, nbytes, writable, owner))


def as_dtype(dtype: Any) -> DType:
    """Accept what `np.dtype` does, the names in ml_dtypes, and PyTorch's dtypes."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype.startswith(_ML_DTYPES):
        import ml_dtypes  # noqa: F401  (registers its dtypes; imported late because it is slow)
    try:
        found: DType = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise UsageError(f"{dtype!r} is not a dtype") from None
    if found.hasobject:
        raise UsageError(f"dtype {found} holds Python objects, which cannot leave their process")
    return found


@lru_cache(256)
def dtype_name(dtype: DType) -> str:
    """`str(dtype)`, cached because NumPy takes microseconds for it."""
    return str(as_dtype(dtype))


def portable_name(dtype: DType) -> str:
    """A name that `as_dtype` accepts in another process. Structured dtypes have none."""
    return dtype.name if dtype.isbuiltin == 2 else dtype.str


class DeviceViews(NamedTuple):
    """How to view a simulated device's tensor as a CPU tensor, and the reverse."""

    as_cpu: Callable[[Any], Any]
    as_device: Callable[[Any, int], Any]


simulated_devices: dict[str, DeviceViews] = {}  # by PyTorch's name for the device, such as "npu"


def as_array(value: Any) -> Array:
    """View the memory of an array, a CPU tensor, or anything with DLPack or a buffer."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, _NOT_ARRAYS):
        raise UsageError(f"this {type(value).__name__} is not an array; wrap it in np.array()")
    try:
        if isinstance(value, Viewable):
            return value.numpy()
        if is_tensor(value):
            return _from_tensor(value)
        if hasattr(value, "__array_interface__"):
            return np.asarray(value)
        if hasattr(value, "__dlpack__"):
            return _from_dlpack(value)
        return np.asarray(memoryview(value))
    except UsageError:
        raise
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        kind = type(value).__name__
        why = "" if str(error).startswith("memoryview:") else f": {error}"
        raise UsageError(f"this {kind} is not an array in this host's memory{why}") from None


def like(model: Any, array: Array) -> Any:
    """Return `array` as a tensor if `model` is a tensor, and otherwise unchanged."""
    if not is_tensor(model):
        return array
    if not model.is_cpu and (views := simulated_devices.get(model.device.type)):
        return views.as_device(to_tensor(array), model.device.index)
    return to_tensor(array)


def to_tensor(array: Array) -> Any:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise UsageError("tensors need PyTorch: pip install torch") from None
    return torch.from_dlpack(_Exported(array))


def forbid_resizing(value: Any) -> None:
    """Pin a tensor's storage, since a resize would free it. `Tensor.numpy()` has that effect."""
    if is_tensor(value):
        torch = sys.modules["torch"]
        torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy()


def bytes_of(array: Array) -> memoryview:
    """A flat view of a contiguous array, whatever its dtype."""
    return array.reshape(-1).view(np.uint8).data


def to_dlpack(array: Array, **options: Any) -> Any:
    if (code := _DLPACK_CODES.get(dtype_name(array.dtype))) is None:
        return array.__dlpack__(**options)
    capsule = array.view(f"u{array.itemsize}").__dlpack__(**options)
    _native.set_dlpack_type_code(capsule, code)
    return capsule


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")  # if there is a tensor, PyTorch is already imported
    return torch is not None and isinstance(value, torch.Tensor)


def needs_gradient(value: Any) -> bool:
    return is_tensor(value) and value.requires_grad and sys.modules["torch"].is_grad_enabled()


def never_compiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Under `torch.compile`, break the graph and run `function` as it is written."""
    uncompiled: list[Callable[_P, _R]] = []

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        if not uncompiled:
            uncompiled.append(sys.modules["torch"].compiler.disable(function))
        return uncompiled[0](*args, **kwargs)

    return call


class _Exported:
    def __init__(self, array: Array) -> None:
        self._array = array
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        return to_dlpack(self._array, **options)


class _Relabelled:
    """A DLPack producer whose extra dtype is shown to NumPy as unsigned integers."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.dtype: DType | None = None

    def __dlpack__(self, **options: Any) -> Any:
        if "copy" in options:  # forbid a copy, because results written to it would be lost
            options["copy"] = False
        capsule = self._producer.__dlpack__(**options)
        self.dtype = _relabel(capsule)
        return capsule


def _relabel(capsule: Any) -> DType | None:
    """Relabel an extra dtype as unsigned integers. Returns that dtype, or None for any other."""
    if (code := _native.dlpack_type_code(capsule)) not in _DLPACK_EXTRAS:
        return None
    _native.set_dlpack_type_code(capsule, _DLPACK_UNSIGNED)
    return _extra_dtype(code)


@cache
def _extra_dtype(code: int) -> DType:
    return as_dtype(_DLPACK_EXTRAS[code])


def _from_dlpack(producer: Any) -> Array:
    relabelled = _Relabelled(producer)
    array = np.from_dlpack(relabelled)
    return array if relabelled.dtype is None else array.view(relabelled.dtype)


class _Capsule:
    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


def _from_tensor(tensor: Any) -> Array:
    """Avoids `tensor.numpy()`, after which the tensor's storage could never be resized."""
    torch = sys.modules["torch"]
    if torch.compiler.is_dynamo_compiling():  # cheaper than `never_compiled` on every call
        return _from_traced_tensor(tensor)
    if type(tensor) is not torch.Tensor and hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()  # the result of a functional collective
    if not tensor.is_cpu and (views := simulated_devices.get(tensor.device.type)):
        tensor = views.as_cpu(tensor)
    is_plain = tensor.is_cpu and tensor.layout is torch.strided
    if is_plain:
        _check_memory(tensor)
    # Skip the Python code of `Tensor.__dlpack__`, which takes longer than a small collective.
    export = getattr(torch._C, "_to_dlpack_versioned", None)  # noqa: SLF001  (has no public name)
    if export and is_plain and type(tensor) is torch.Tensor:
        dtype = _relabel(capsule := export(tensor))
        array = np.from_dlpack(_Capsule(capsule))
        return array if dtype is None else array.view(dtype)
    return _from_dlpack(tensor.detach() if tensor.requires_grad else tensor)


_from_traced_tensor = never_compiled(_from_tensor)


def _check_memory(tensor: Any) -> None:
    """Refuse tensors that PyTorch would export, but whose memory does not hold their values."""
    if tensor.is_neg() or tensor.is_conj():
        raise BufferError("its sign is yet to be applied; call resolve_conj() and resolve_neg()")
    if tensor.data_ptr() <= tensor.storage_offset() * tensor.itemsize and tensor.numel():
        raise BufferError("its storage has been freed, or it only wraps others, as a DTensor does")
