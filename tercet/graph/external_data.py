"""Weights kept in files beside the model. Each file is mapped once, however many tensors it holds."""

import mmap
import os
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import onnx
import onnx_ir as ir

from tercet.errors import ModelError

# A mapping holds a descriptor, and some exporters write one file for each tensor. So only large files are
# mapped, and only so many.
_MAP_FROM_BYTES = 1 << 20
_MAX_MAPPINGS = 16


class ExternalFiles:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._contents: dict[str, np.ndarray] = {}
        self._mappings = 0

    def read(self, tensor: ir.ExternalTensor) -> np.ndarray:
        location = os.fspath(tensor.location)
        if location not in self._contents:
            self._contents[location] = self._open(location)
        content, start = self._contents[location], tensor.offset or 0
        if tensor.length not in (None, 0, tensor.nbytes):
            raise ModelError(
                f"tensor {tensor.name!r} needs {tensor.nbytes} bytes and declares {tensor.length}"
            )
        if start < 0 or start + tensor.nbytes > content.size:
            raise ModelError(
                f"external data {location!r} has {content.size} bytes, and tensor {tensor.name!r} "
                f"ends at byte {start + tensor.nbytes}; the file is truncated or is not this model's"
            )
        raw, shape = content[start : start + tensor.nbytes], tensor.shape.numpy()
        if tensor.dtype.bitwidth < 8:
            packed = onnx.TensorProto(data_type=int(tensor.dtype), dims=shape, raw_data=raw.tobytes())
            return onnx.numpy_helper.to_array(packed)
        return np.require(raw.view(tensor.dtype.numpy()).reshape(shape), requirements="A")

    def _open(self, location: str) -> np.ndarray:
        if self._folder is None:
            raise ModelError(f"its weights are in external data {location!r}; pass the model's path instead")
        # Judged by the name, not by where links lead: a Hugging Face cache links to files in another folder.
        if any(
            path.anchor or ".." in path.parts for path in (PurePosixPath(location), PureWindowsPath(location))
        ):
            raise ModelError(f"external data {location!r} is outside the model's folder")
        path = self._folder / location
        try:
            if not path.is_file():
                raise ModelError(f"external data {location!r} is missing from {str(self._folder)!r}")
            with path.open("rb") as file:
                if path.stat().st_size < _MAP_FROM_BYTES or self._mappings >= _MAX_MAPPINGS:
                    return np.frombuffer(file.read(), np.uint8)
                self._mappings += 1
                return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        except OSError as error:
            raise ModelError(f"external data {location!r}: {error.strerror}") from None
