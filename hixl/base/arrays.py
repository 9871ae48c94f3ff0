"""Seeing any array as NumPy's, and lending NumPy's to other libraries, without a copy."""

import importlib
import sys
from collections.abc import Callable
from functools import cache, lru_cache, wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar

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

# NumPy's DLPack code knows none of these, so they cross as unsigned integers of the same width.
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
    """A class of ours that `as_array` accepts with no further questions."""

    def numpy(self) -> Array:
        raise NotImplementedError


class RawMemory:
    """Bytes at an address, for `np.asarray`. Every view refers to this, and so to the `owner`."""

    def __init__(self, address: int, nbytes: int, writable: bool, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, not writable),
        }


def memory_at(address: int, nbytes: int, *, writable: bool = True, owner: object = None) -> Array:
    """It keeps the memory's `owner` alive. With none, the caller vouches for the memory."""
    return np.asarray(RawMemory(address, nbytes, writable, owner))


def as_dtype(dtype: Any) -> DType:
    """Accept what `np.dtype` does, the names in ml_dtypes, and PyTorch's dtypes."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype.startswith(_ML_DTYPES):
        import ml_dtypes  # noqa: F401  (it registers its names, and takes longer than NumPy to load)
    try:
        found: DType = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise UsageError(f"{dtype!r} is not a dtype") from None
    if found.hasobject:
        raise UsageError(f"dtype {found} holds Python objects, which cannot leave their process")
    return found


@lru_cache(256)
def dtype_name(dtype: DType) -> str:
    """NumPy takes microseconds to print a dtype."""
    return str(as_dtype(dtype))


def portable_name(dtype: DType) -> str:
    """What `as_dtype` reads back in another process. Structured dtypes have no such name."""
    return dtype.name if dtype.isbuiltin == 2 else dtype.str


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
    """Give `array` as a tensor to a caller who passed one."""
    return to_tensor(array) if is_tensor(model) else array


def to_tensor(array: Array) -> Any:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise UsageError("tensors need PyTorch: pip install torch") from None
    return torch.from_dlpack(_Exported(array))


def forbid_resizing(value: Any) -> None:
    """Resizing a tensor frees its memory under any view. PyTorch refuses once NumPy has seen it."""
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
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported it
    return torch is not None and isinstance(value, torch.Tensor)


def needs_gradient(value: Any) -> bool:
    return is_tensor(value) and value.requires_grad and sys.modules["torch"].is_grad_enabled()


def never_compiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Under `torch.compile`, break the graph and run `function` as it is written."""
    shielded: list[Callable[_P, _R]] = []

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        if not shielded:
            shielded.append(sys.modules["torch"].compiler.disable(function))
        return shielded[0](*args, **kwargs)

    return call


class _Exported:
    def __init__(self, array: Array) -> None:
        self._array = array
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        return to_dlpack(self._array, **options)


class _Disguised:
    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.dtype: DType | None = None

    def __dlpack__(self, **options: Any) -> Any:
        if "copy" in options:  # unless forbidden it may lend a copy, where results would be lost
            options["copy"] = False
        capsule = self._producer.__dlpack__(**options)
        self.dtype = _disguise(capsule)
        return capsule


def _disguise(capsule: Any) -> DType | None:
    """Passes an extra dtype off as unsigned integers, and says which it was."""
    if (code := _native.dlpack_type_code(capsule)) not in _DLPACK_EXTRAS:
        return None
    _native.set_dlpack_type_code(capsule, _DLPACK_UNSIGNED)
    return _extra_dtype(code)


@cache
def _extra_dtype(code: int) -> DType:
    return as_dtype(_DLPACK_EXTRAS[code])


def _from_dlpack(producer: Any) -> Array:
    disguised = _Disguised(producer)
    array = np.from_dlpack(disguised)
    return array if disguised.dtype is None else array.view(disguised.dtype)


class _Capsule:
    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


def _from_tensor(tensor: Any) -> Array:
    """Not `tensor.numpy()`, which would forbid resizing its storage ever after."""
    torch = sys.modules["torch"]
    if torch.compiler.is_dynamo_compiling():  # asking costs less than shielding every call
        return _from_traced_tensor(tensor)
    if type(tensor) is not torch.Tensor and hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()  # the result of a functional collective
    is_plain = tensor.is_cpu and tensor.layout is torch.strided
    if is_plain:
        _check_memory(tensor)
    # Past Python's side of `__dlpack__`, which takes longer than a small collective does.
    export = getattr(torch._C, "_to_dlpack_versioned", None)
    if export and is_plain and type(tensor) is torch.Tensor:
        dtype = _disguise(capsule := export(tensor))
        array = np.from_dlpack(_Capsule(capsule))
        return array if dtype is None else array.view(dtype)
    return _from_dlpack(tensor.detach() if tensor.requires_grad else tensor)


_from_traced_tensor = never_compiled(_from_tensor)


def _check_memory(tensor: Any) -> None:
    """PyTorch exports these too, and NumPy would then show other numbers than the tensor's."""
    if tensor.is_neg() or tensor.is_conj():
        raise BufferError("its sign is yet to be applied; call resolve_conj() and resolve_neg()")
    if tensor.data_ptr() <= tensor.storage_offset() * tensor.itemsize and tensor.numel():
        raise BufferError("its storage has been freed, or it only wraps others, as a DTensor does")
