"""The seam between plans and a GPU: `base` states it, and `real` and `emulated` implement it."""
