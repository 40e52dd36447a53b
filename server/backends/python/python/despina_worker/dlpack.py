"""DLPack, for what NumPy's own lacks: BF16, old versions' BOOL, bare capsules and GPUs."""

from __future__ import annotations

import ctypes
import types
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_uint64, c_void_p
from typing import Any

import numpy as np

from .errors import TritonModelException

CPU, CUDA, CUDA_HOST = 1, 2, 3
BFLOAT, BOOL = 4, 6
KINDS = {0: "i", 1: "u", 2: "f", BFLOAT: "u", BOOL: "b"}


class Header(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


open_capsule = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export(array: Any, is_bf16: bool) -> Any:
    if not hasattr(array, "__dlpack__"):
        raise TritonModelException(f"DLPack needs NumPy 1.22 or later, not {np.__version__}")
    code = BFLOAT if is_bf16 else BOOL if array.dtype == bool else None
    # Whoever takes it may write to it, and may not know of strides.
    array = np.require(array, requirements=["C", "W"])
    capsule = (array.view(np.uint8) if code == BOOL else array).__dlpack__()
    if code:
        Header.from_address(open_capsule(capsule, b"dltensor")).code = code
    return capsule


def adopt(source: Any) -> tuple[Any, bool]:
    """An array, and whether its 16-bit words are BF16. Only a GPU's memory is copied."""
    capsule = source.__dlpack__() if hasattr(source, "__dlpack__") else source
    try:
        header = Header.from_address(open_capsule(capsule, b"dltensor"))
    except ValueError:
        raise TritonModelException(
            f"from_dlpack takes an unused capsule or an object with __dlpack__, not {type(source)}"
        ) from None
    if header.code not in KINDS or header.lanes != 1 or header.bits % 8:
        raise TritonModelException(
            f"DLPack type {header.code} of {header.bits} bits is not supported"
        )
    dtype = np.dtype(f"{KINDS[header.code]}{header.bits // 8}")
    shape = tuple(header.shape[: header.ndim])
    if 0 in shape:
        return np.empty(shape, dtype), header.code == BFLOAT
    steps = header.strides[: header.ndim] if header.strides else None
    layout = {"version": 3, "typestr": dtype.str, "shape": shape}
    layout["strides"] = tuple(step * dtype.itemsize for step in steps) if steps else None
    # The capsule is never marked as used, so it frees the memory once the last view has gone.
    address, owner = header.data + header.byte_offset, capsule
    if header.device_type == CUDA:
        last = sum((size - 1) * step for size, step in zip(shape, steps)) if steps else None
        owner = np.empty(int(np.prod(shape)) if last is None else last + 1, dtype)
        copy_from_gpu(owner, address, header.device_id)
        address = owner.ctypes.data
    elif header.device_type not in (CPU, CUDA_HOST):
        raise TritonModelException(f"DLPack device type {header.device_type} is not supported")
    view = types.SimpleNamespace(
        owner=owner, __array_interface__=layout | {"data": (address, False)}
    )
    return np.asarray(view), header.code == BFLOAT


def copy_from_gpu(target: Any, address: int, ordinal: int) -> None:
    driver, device, context = ctypes.CDLL("libcuda.so.1"), c_int32(), c_void_p()

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(driver, name)(*arguments):
            raise TritonModelException(
                f"cannot copy from GPU {ordinal}: {name} gave error {status}"
            )

    call("cuDeviceGet", byref(device), ordinal)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    call("cuCtxPushCurrent_v2", context)
    try:
        # Any stream may still be writing it.
        call("cuCtxSynchronize")
        call(
            "cuMemcpyDtoH_v2",
            c_void_p(target.ctypes.data),
            c_uint64(address),
            c_size_t(target.nbytes),
        )
    finally:
        driver.cuCtxPopCurrent_v2(byref(context))
        driver.cuDevicePrimaryCtxRelease_v2(device)
