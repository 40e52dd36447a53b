"""Tests DLPack between the client crate and NumPy, through tests/fixtures/bridge.rs."""

import ctypes
import sys
from ctypes import c_bool, c_char_p, c_void_p, py_object, pythonapi

import numpy as np
import pytest
from harness import EXAMPLES

NAMES = {True: b"dltensor_versioned", False: b"dltensor"}
USED = {True: b"used_dltensor_versioned", False: b"used_dltensor"}
both_wrappers = pytest.mark.parametrize("versioned", [True, False])


def declare(function, result, *arguments):
    function.restype, function.argtypes = result, arguments


@pytest.fixture(scope="module")
def rust():
    rust = ctypes.CDLL(EXAMPLES / "libbridge.so")
    declare(rust.make, c_void_p)
    declare(rust.export, c_void_p, c_void_p, c_bool)
    declare(rust.adopt, c_void_p, c_void_p, c_bool)
    declare(rust.address, c_void_p, c_void_p)
    declare(rust.release, None, c_void_p)
    declare(pythonapi.PyCapsule_New, py_object, c_void_p, c_char_p, c_void_p)
    declare(pythonapi.PyCapsule_GetPointer, c_void_p, py_object, c_char_p)
    declare(pythonapi.PyCapsule_SetName, ctypes.c_int, py_object, c_char_p)
    return rust


def to_numpy(rust, tensor, versioned):
    class Producer:
        def __dlpack__(self, **options):
            return pythonapi.PyCapsule_New(rust.export(tensor, versioned), NAMES[versioned], None)

    return np.from_dlpack(Producer())


def from_numpy(rust, array, versioned):
    capsule = array.__dlpack__(max_version=(1, 0) if versioned else None)
    managed = pythonapi.PyCapsule_GetPointer(capsule, NAMES[versioned])
    pythonapi.PyCapsule_SetName(capsule, USED[versioned])
    return rust.adopt(managed, versioned)


@both_wrappers
def test_numpy_reads_ours_in_place_and_it_is_freed_once(rust, versioned):
    tensor, freed = rust.make(), rust.freed()
    array = to_numpy(rust, tensor, versioned)
    assert (array.ctypes.data, array.flags.writeable) == (rust.address(tensor), False)
    rust.release(tensor)
    assert (array.dtype, array.tolist()) == (np.float32, [[0, 1, 2], [3, 4, 5]])
    assert rust.freed() == freed
    del array
    assert rust.freed() == freed + 1


@both_wrappers
@pytest.mark.parametrize("dtype", "?BHIQbhiqefd")
def test_we_read_numpys_in_place_and_call_its_deleter_once(rust, versioned, dtype):
    array = np.arange(30).astype(dtype)[6:].reshape(2, 1, 3, 4)
    # NumPy's export holds one reference to the array, which its deleter gives back.
    holders = sys.getrefcount(array)
    tensor = from_numpy(rust, array, versioned)
    assert rust.address(tensor) == array.ctypes.data
    again = to_numpy(rust, tensor, versioned)
    rust.release(tensor)
    np.testing.assert_array_equal(again, array, strict=True)
    assert (again.ctypes.data, sys.getrefcount(array)) == (array.ctypes.data, holders + 1)
    del again
    assert sys.getrefcount(array) == holders


@pytest.mark.parametrize(
    ("array", "is_taken"),
    [
        (np.array(1.5), True),
        (np.zeros((0, 3)), True),
        (np.zeros((1, 3)).T, True),
        (np.zeros((2, 3)).T, False),
        (np.zeros(4)[::-1], False),
        (np.zeros(2, complex), False),
    ],
)
def test_what_cannot_be_taken_is_refused_and_still_deleted(rust, array, is_taken):
    holders = sys.getrefcount(array)
    tensor = from_numpy(rust, array, True)
    assert bool(tensor) == is_taken
    if tensor:
        assert to_numpy(rust, tensor, True).shape == array.shape
        rust.release(tensor)
    assert sys.getrefcount(array) == holders
