"""The CUDA provider: primitives become steps (`schedules`), which a `plan` runs on one of the `devices`."""
