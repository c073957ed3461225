"""The loops. Each factory takes a kernel's structure and returns the function to compile.

A kernel does the work items from `first` up to `last`, and takes its other arguments by name from the launch.
These modules are loaded only when the kernel cache misses.
"""
