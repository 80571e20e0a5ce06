"""Runs Metal kernels on a Linux CPU, checking them as it goes. See docs/kernels.md."""

from support.metal_cpu.build import KernelFault
from support.metal_cpu.kernel import CheckedKernel

__all__ = ["CheckedKernel", "KernelFault"]
