"""Running kernels directly on the interpreter, for the emulator's own tests."""

import numpy as np
import pytest

from .memory import GlobalMemory
from .program import Module
from .scheduler import launch


def kernel_text(body, parameters=2, header="", directives=""):
    """A kernel whose pointers are in %rd0 onwards, with the thread's index in %r0 and the shared base in %r1."""
    return f"""
        .version 8.0
        .target sm_90
        .address_size 64
        .extern .shared .align 16 .b8 dynamic[];
        {header}
        .visible .entry kernel({", ".join(f".param .u64 parameter{index}" for index in range(parameters))}) {directives}
        {{
            .reg .pred %p<9>; .reg .b16 %h<9>; .reg .b32 %r<32>; .reg .f32 %f<9>; .reg .b64 %rd<32>;
            {" ".join(f"ld.param.u64 %rd{index}, [parameter{index}];" for index in range(parameters))}
            mov.u32 %r0, %tid.x;
            mov.u32 %r1, dynamic;
            {body}
            ret;
        }}"""


def run(ptx, inputs, output, grid=1, block_size=64, shared=0):
    """Passes the inputs and then an unwritten array like `output`, whose final contents it returns."""
    memory = GlobalMemory()
    (kernel,) = Module(ptx, memory).kernels.values()
    addresses = [memory.allocate(array.nbytes) for array in (*inputs, output)]
    for address, array in zip(addresses, inputs):
        memory.write(address, np.frombuffer(array.tobytes(), np.uint8))
    launch(kernel, memory, grid, block_size, addresses, shared)
    return memory.read(addresses[-1], output.nbytes).view(output.dtype).reshape(output.shape)


def compile_elementwise(expression, source_dtype, result_dtype):
    """NVVM's PTX for `result[i] = expression`, in which `a` and `b` are elements of the two inputs."""
    pytest.importorskip("numba_cuda")
    import numba
    from numba import cuda
    from numba.cuda import libdevice

    namespace = {"cuda": cuda, "libdevice": libdevice, "np": np}
    exec(f"def kernel(x, y, result):\n i = cuda.grid(1)\n a, b = x[i], y[i]\n result[i] = {expression}", namespace)
    dtypes = (source_dtype, source_dtype, result_dtype)
    signature = tuple(numba.types.CPointer(numba.from_dtype(np.dtype(dtype))) for dtype in dtypes)
    with pytest.MonkeyPatch.context() as patch:
        # numba-cuda 0.30 refers to this function, which NumPy 2.5 removed.
        if not hasattr(np, "row_stack"):
            patch.setattr(np, "row_stack", lambda arrays: np.vstack(arrays), raising=False)
        return cuda.compile_ptx(namespace["kernel"], signature, cc=(9, 0))[0]
