"""What can be proven about kernels without a GPU. Audits always use the emulator, which does the counting."""

from dataclasses import dataclass

import numpy as np
import support

from gpu_ep.devices.emulated import LaunchRecord, program_of, recording
from gpu_ep.emulator import Traffic

ARCHITECTURES = (80, 90)
REGISTERS_PER_BLOCK = 65536


@dataclass
class Audit:
    outputs: list[np.ndarray]
    launches: list[LaunchRecord]

    @property
    def kernels(self):
        """The factory of each launch."""
        return [launch.kernel.kernel.factory for launch in self.launches]

    @property
    def blocks(self):
        return [int(np.prod(launch.grid)) for launch in self.launches]

    @property
    def sector_use(self):
        """The share of each sector that the warp which asked for it uses."""
        return sum((launch.stats.total for launch in self.launches), Traffic()).sector_use

    @property
    def block_sector_use(self):
        """The same, for everything that one block asks for: what gets past the L1 cache."""
        traffic = (each for launch in self.launches for each in launch.stats.block_accesses.values())
        return sum(traffic, Traffic()).sector_use

    @property
    def instructions_per_output_byte(self):
        instructions = sum(launch.stats.thread_instructions for launch in self.launches)
        return instructions / sum(output.nbytes for output in self.outputs)


def check_kernel(kernel, threads, allow_f64=False, allow_division=False):
    name = kernel.kernel.entry
    for architecture in ARCHITECTURES:
        binary = kernel.link(architecture)
        assert binary.cubin.startswith(b"\x7fELF")
        assert binary.spilled_bytes == binary.local_bytes == 0, (
            f"{name} uses local memory on sm_{architecture}"
        )
        assert binary.registers * threads <= REGISTERS_PER_BLOCK, (
            f"{name} needs too many registers for its block"
        )
    assert allow_f64 or ".f64" not in kernel.ptx, f"{name} computes in float64"
    looped = program_of(kernel).loop_instructions()
    divisions = [
        i for i in looped if i.name in ("div", "rem") and not {"f32", "f64"} & set(i.opcode.split("."))
    ]
    assert allow_division or not divisions, f"{name} divides integers in a loop: {divisions[0]}"


def audit(
    proto, feeds, layout="auto", allow_f64=None, allow_division=False, provider_options=None, **options
):
    """Runs a model and checks every kernel it launches. float64 is allowed if an input or output has it."""
    provider = support.cuda(layout, **{**(provider_options or {}), "emulate": True})
    session = support.session(proto, provider, **options)
    with recording() as launches:
        outputs = session.run(None, feeds)
    if allow_f64 is None:
        allow_f64 = any(array.dtype in (np.float64, np.complex128) for array in (*feeds.values(), *outputs))
    for launch in launches:
        check_kernel(launch.kernel, np.prod(launch.block), allow_f64, allow_division)
    return Audit(outputs, launches)
