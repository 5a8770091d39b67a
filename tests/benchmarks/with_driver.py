"""The workload, as if importing it started the CUDA driver like diffusers does. Its ranks then start as on GPUs."""

from workload import Workload

from harness.compat import cuda

__all__ = ["Workload"]

cuda.driver_is_started = lambda: True
