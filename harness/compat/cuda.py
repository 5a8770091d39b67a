"""The state of the CUDA driver and of TF32."""

import ctypes
import os

import torch

_DRIVER = "libcuda.so.1"
_CUDA_SUCCESS = 0


def driver_is_started() -> bool:
    """Whether this process, or the one that it was forked from, has initialised the CUDA driver.

    Merely importing some libraries does so. After that, even CPU training fails in a fork, because optimizers and
    autograd query the driver. Asking this question does not initialise it.
    """
    if torch.cuda.is_initialized():
        return True
    try:
        driver = ctypes.CDLL(_DRIVER, mode=os.RTLD_NOLOAD)
    except OSError:  # nothing has loaded it
        return False
    # torch calls a fork bad once its parent has merely counted the GPUs, so that means nothing without a driver.
    if torch.cuda._is_in_bad_fork():
        return True
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _CUDA_SUCCESS)


def disable_tf32() -> None:
    """Compute float32 matrix products and convolutions in float32. TF32 keeps only three decimal digits."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    if hasattr(torch.backends, "fp32_precision"):  # from torch 2.9 on, convolutions can inherit this setting
        torch.backends.fp32_precision = "ieee"
        torch.backends.cudnn.fp32_precision = "ieee"
