"""Binding: from a region and its input shapes to a list of primitives, for providers that run those."""
