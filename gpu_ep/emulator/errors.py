"""Everything the emulator can object to."""


class EmulatorError(Exception):
    """Base of all emulator errors."""

    def __init__(self, message: str, thread: int = 0) -> None:
        super().__init__(message)
        self.thread = thread  # index within the batch, which the scheduler turns into coordinates


class ParseError(EmulatorError):
    """The text is not a PTX module with exactly one kernel."""


class UnknownInstructionError(ParseError):
    """An instruction, modifier or special register that the emulator does not implement."""


class LaunchError(EmulatorError):
    """The arguments or geometry do not suit the kernel, or exceed CUDA's limits."""


class OutOfBoundsError(EmulatorError):
    """An access outside every live allocation, extent or variable."""


class MisalignedError(EmulatorError):
    """An address that is not a multiple of the access size."""


class UninitialisedError(EmulatorError):
    """A read of bytes that nothing has written."""


class RaceError(EmulatorError):
    """Two threads touched the same bytes in no defined order, and at least one of them wrote."""


class BarrierDivergenceError(EmulatorError):
    """Threads wait at a barrier or warp collective that their peers do not reach."""


class TrapError(EmulatorError):
    """The kernel executed `trap`."""


class RunawayError(EmulatorError):
    """The kernel exceeded the instruction limit."""
