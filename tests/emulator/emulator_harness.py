"""Runs Numba kernels and PTX snippets on host arrays."""

import functools

import numpy as np
import pytest

from gpu_ep.emulator import Memory, launch, parse

REGISTERS = ".reg .pred %p<9>; .reg .b16 %h<9>; .reg .b32 %r<9>; .reg .b64 %d<9>;"


class Uninitialised:
    """An argument that is allocated but never written by the host."""

    def __init__(self, nbytes):
        self.nbytes = nbytes


def run(program, grid, block, *arguments, **options):
    """Launch with arrays copied to the device and back in place. Returns the statistics."""
    memory, args = Memory(), []
    for argument in arguments:
        is_scalar = isinstance(argument, np.generic)
        args.append(argument if is_scalar else np.uint64(memory.allocate(argument.nbytes)))
        if isinstance(argument, np.ndarray):
            memory.write(args[-1], argument)
    stats = launch(program, memory, np.atleast_1d(grid), np.atleast_1d(block), args, **options)
    for argument, address in zip(arguments, args):
        if isinstance(argument, np.ndarray):
            argument[...] = memory.read(address, argument.nbytes).view(argument.dtype).reshape(argument.shape)
    return stats


@functools.cache
def compiled(function, signature, cc=(8, 0)):
    """`signature` is like "float32* uint32"."""
    cuda = pytest.importorskip("numba.cuda")
    from numba import types

    parameters = tuple(
        types.CPointer(getattr(types, name[:-1])) if name.endswith("*") else getattr(types, name)
        for name in signature.split()
    )
    return parse(cuda.compile_ptx(function, parameters, cc=cc)[0])


def snippet(body, pointers=1, declarations=""):
    """A kernel in which %a0, %a1... are the arguments, %t is %tid.x and %i the index in the grid."""
    parameters = ", ".join(f".param .u64 p{n}" for n in range(pointers))
    loads = " ".join(f"ld.param.u64 %a{n}, [p{n}];" for n in range(pointers))
    return parse(
        f""".version 8.0
        {declarations}
        .visible .entry snippet({parameters}) {{
        {REGISTERS} .reg .b64 %a<9>; .reg .b32 %t, %i, %b, %n; {loads}
        mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x; mov.u32 %n, %ntid.x; mad.lo.u32 %i, %b, %n, %t;
        {body}
        }}"""
    )


def per_thread(body, threads=32, block=None):
    """What each thread leaves in %r0."""
    out = np.zeros(threads, np.uint32)
    program = snippet(f"mov.u32 %r0, 0; {body} mad.wide.u32 %d8, %i, 4, %a0; st.global.u32 [%d8], %r0;")
    run(program, threads // (block or threads), block or threads, out)
    return out


def evaluate(opcode, result_dtype, *operands):
    """Apply one instruction to arrays, one thread to an element."""
    out = np.zeros(len(operands[0]), result_dtype)
    arrays = [out, *(np.array(operand) for operand in operands)]
    names = [f"%{'hhrd'[array.itemsize.bit_length() - 1]}{n}" for n, array in enumerate(arrays)]
    lines = []
    for n in [*range(1, len(arrays)), 0]:
        size = arrays[n].itemsize
        lines.append(f"mad.wide.u32 %d8, %i, {size}, %a{n};")
        if n:
            lines.append(f"ld.global.b{8 * size} {names[n]}, [%d8];")
        elif out.dtype == bool:
            lines.append(f"{opcode} %p0, {', '.join(names[1:])}; selp.b16 %h0, 1, 0, %p0; st.u8 [%d8], %h0;")
        else:
            lines.append(f"{opcode} {', '.join(names)}; st.global.b{8 * size} [%d8], {names[0]};")
    run(snippet("\n".join(lines), len(arrays)), len(out), 1, *arrays)
    return out


def assert_same_floats(actual, expected):
    """Equal, including the sign of zero; any NaN matches any other."""
    actual, expected = actual.astype(np.float64), np.asarray(expected).astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))
