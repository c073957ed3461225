"""Runs a scatter or sampling node in one regime: checks its result, its kernels and its use of sectors."""

import cuda_audit
import numpy as np
import support

from gpu_ep import emulator, schedules
from gpu_ep.compiler import compile_launch, pack_arguments
from gpu_ep.devices.emulated import SM_COUNT, program_of
from gpu_ep.schedules.context import Context
from tercet import parity
from tercet.parity.compare import difference
from tercet.parity.graphs import build
from tercet.parity.inputs import Input


def graph(op_type, arrays, layout="NCHW", images=(0,), unaligned=False, **attributes):
    """A model and its feeds. In NHWC, the inputs numbered in `images` and the output are channels last."""
    inputs = [
        Input(array.dtype, array.shape, lambda _, array=array: array, follows_layout=number in images)
        for number, array in enumerate(arrays)
    ]
    built = build(parity.Case(op_type, 24, tuple(inputs), attributes, unaligned=unaligned), layout)
    return built.model, built.feeds


def check(model, feeds, layout="NCHW", exact=False, **options):
    """Audits the model on the emulator, and compares its result with the CPU provider's."""
    audit = cuda_audit.audit(model, feeds, layout, **options)
    mismatch = difference(audit.outputs, support.run(model, feeds, support.cpu(layout)), exact)
    assert mismatch is None, mismatch
    if support.ON_HARDWARE:
        provider = support.cuda(layout, **options.pop("provider_options", {}))
        assert difference(support.run(model, feeds, provider, **options), audit.outputs, exact) is None
    audit.launches = [launch for launch in audit.launches if launch.kernel.kernel.module != "map"]
    return audit


def fixed_accesses(audit, other):
    """(kernel, traffic) for each instruction whose sectors are the schedule's doing, by warp request.

    Three kinds are left out. An access depends on the data if its traffic differs in `other`, a run on other
    indices or coordinates. And where several threads read each element, such as the index of a slice or the
    box of a bin, the warp needs less than a sector however it is scheduled. So does the one thread
    of a launch that clears a single word.
    """
    return [
        (launch.kernel.kernel.factory, traffic)
        for launch, twin in zip(audit.launches, other.launches, strict=True)
        for instruction, traffic in launch.stats.accesses.items()
        if twin.stats.accesses.get(instruction) == traffic
        and 8 < traffic.bytes_requested < 2 * traffic.bytes_used
    ]


def steps_of(primitive, **options):
    return schedules.schedule(primitive, Context(SM_COUNT, **options))


def run_last_blocks(launch, count, tails, output, elements):
    """Runs the end of a huge launch, with only the ends of its tensors filled. Returns the end of `output`."""
    assert launch.index_bits == 64
    kernel, memory = compile_launch(launch), emulator.Memory()
    cuda_audit.check_kernel(kernel, np.prod(launch.block))
    starts = {tensor.buffer: memory.allocate(tensor.buffer.nbytes) for tensor in launch.tensors}
    for tensor, tail in tails.items():
        memory.write(starts[tensor.buffer] + tensor.buffer.nbytes - tail.nbytes, np.ascontiguousarray(tail))
    arguments = pack_arguments(launch, lambda tensor: starts[tensor.buffer] + tensor.byte_offset)
    blocks = range(max(launch.grid[0] - count, 0), launch.grid[0])
    emulator.launch(program_of(kernel), memory, launch.grid, launch.block, arguments, blocks=blocks)
    nbytes = elements * output.dtype.itemsize
    return memory.read(starts[output.buffer] + output.buffer.nbytes - nbytes, nbytes).view(output.dtype)
