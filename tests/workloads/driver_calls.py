"""Calls the driver directly, and so stands in for the frameworks on the simulator."""

import ctypes
import pathlib

import rounds

driver = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    code = getattr(driver, name)(*arguments)
    if code:
        raise RuntimeError(f"{name} gave {code}")


def make(name, *arguments):
    handle = ctypes.c_void_p()
    call(name, ctypes.byref(handle), *arguments)
    return handle


call("cuInit", 0)
call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", 0))
module = make("cuModuleLoadData", pathlib.Path("spin.ptx").read_bytes())
spin = make("cuModuleGetFunction", module, b"mps_shim_spin")
target, nanoseconds = (
    make("cuMemAlloc_v2", ctypes.c_size_t(8)),
    ctypes.c_uint64(5_000_000),
)
parameters = (ctypes.c_void_p * 2)(
    ctypes.addressof(target), ctypes.addressof(nanoseconds)
)


def enqueue():
    for _ in range(40):
        call("cuLaunchKernel", spin, 1, 1, 1, 1, 1, 1, 0, None, parameters, None)


def finish():
    call("cuCtxSynchronize")
    return b"the simulator computes nothing"


rounds.run(enqueue, finish)
