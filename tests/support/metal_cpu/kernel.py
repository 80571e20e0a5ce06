"""A stand-in for `mx.fast.metal_kernel`. It evaluates its inputs, so it cannot be compiled."""

import ctypes
import math

import mlx.core as mx
import numpy as np
from support.metal_cpu.build import KernelFault, entry_point, runtime
from support.metal_cpu.source import generated_source, translate

_REAL_KERNEL = mx.fast.metal_kernel
_INPUT, _OUTPUT = 0, 1
_CONSTANT_BELOW = 8  # MLX passes smaller inputs in another address space.
_BITS = {1: (mx.uint8, np.uint8), 2: (mx.uint16, np.uint16), 4: (mx.uint32, np.uint32)}


class CheckedKernel:
    def __init__(self, name, input_names, output_names, source, ensure_row_contiguous=True, **more):
        self.real = _REAL_KERNEL(name, input_names, output_names, source, **more)
        self.input_names, self.output_names = input_names, output_names
        self.in_row_order = ensure_row_contiguous
        self.programs = {}

    def __call__(self, *, inputs, output_shapes, output_dtypes, grid, threadgroup, template=None):
        assert grid[1:] == threadgroup[1:] == (1, 1), "only grids of one dimension are supported"
        launch = {"grid": grid, "threadgroup": threadgroup, "template": template}
        launch |= {"output_shapes": output_shapes, "output_dtypes": output_dtypes}
        kinds = [(x.dtype, x.ndim == 0, x.size < _CONSTANT_BELOW) for x in inputs]
        variant = repr((kinds, output_dtypes, template))
        if variant not in self.programs:
            self.programs[variant] = translate(generated_source(self.real, inputs, **launch))
        program = self.programs[variant]
        entry = entry_point(program.text)

        given = {}
        for name, x in zip(self.input_names, inputs, strict=True):
            given |= _as_buffers(name, x, self.in_row_order)
        shapes, dtypes = output_shapes, output_dtypes
        wanted = dict(zip(self.output_names, zip(shapes, dtypes, strict=True), strict=True))
        try:
            memory = {
                name: _output(name, *wanted[name]) if name in wanted else _input(name, given[name])
                for name in program.buffers
            }
            addresses = np.array([array.ctypes.data for array in memory.values()], np.uintp)
            group = min(threadgroup[0], grid[0])
            if message := runtime().checker_launch(entry, addresses.ctypes.data, grid[0], group):
                raise KernelFault(message.decode())
            return [
                mx.array(memory[name].reshape(shape).copy()).view(dtype)
                for name, (shape, dtype) in wanted.items()
            ]
        finally:
            runtime().checker_remove_buffers()


def _as_buffers(name, x, in_row_order):
    """The input's memory as the GPU would see it, and the buffers that describe it."""
    bits = np.asarray(x.view(_BITS[x.dtype.size][0]))
    if in_row_order:
        bits = np.array(bits, order="C")
    strides = np.array(bits.strides, np.int64) // bits.itemsize
    span = 1 + int((np.array(bits.shape, np.int64) - 1) @ strides) if bits.size else 0
    return {
        name: np.lib.stride_tricks.as_strided(bits, (span,), (bits.itemsize,)),
        f"{name}_shape": np.array(bits.shape, np.int32),
        f"{name}_strides": strides,
        f"{name}_ndim": np.array([bits.ndim], np.int32),
    }


def _input(name, values):
    memory = _buffer(name, values.size, values.dtype, _INPUT)
    memory[:] = values
    return memory


def _output(name, shape, dtype):
    return _buffer(name, math.prod(shape), np.dtype(_BITS[dtype.size][1]), _OUTPUT)


def _buffer(name, count, dtype, kind):
    address = runtime().checker_add_buffer(name.encode(), count, dtype.itemsize, kind)
    if not address:
        raise KernelFault(f"no room for the buffer {name}; Metal allows 31")
    return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype)
