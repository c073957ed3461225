"""The kernel cases as a PyTorch user would write them. Indices are put in PyTorch's form before timing."""

import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernel_cases import Case


class Peer(NamedTuple):
    function: Callable[..., Tensor | tuple[Tensor, ...]]
    arguments: Sequence[Tensor]


def _pool(case: Case, x: Tensor) -> Peer:
    attributes = case.attributes
    kernel, stride = attributes["kernel_shape"], attributes["strides"]
    window = (kernel, stride, attributes["pads"][: len(kernel)])
    ceil_mode = bool(attributes.get("ceil_mode"))
    if x.ndim == 3:
        # PyTorch has a channels-last format only from two spatial axes on.
        x, window = x.unsqueeze(2), tuple((first, *rest) for first, rest in zip((1, 1, 0), window))
    maximum, average = (F.max_pool2d, F.avg_pool2d) if x.ndim == 4 else (F.max_pool3d, F.avg_pool3d)
    with_indices, counts_pad = case.outputs == 2, bool(attributes.get("count_include_pad"))
    functions = {
        "MaxPool": lambda x: maximum(x, *window, ceil_mode=ceil_mode, return_indices=with_indices),
        "AveragePool": lambda x: average(x, *window, ceil_mode, counts_pad),
        # F.lp_pool2d takes no padding, and makes more passes than this.
        "LpPool": lambda x: average(x * x, *window, ceil_mode, divisor_override=1).sqrt(),
    }
    return Peer(functions[case.op_type], [x])


def _global_pool(case: Case, x: Tensor) -> Peer:
    reduce, axes = torch.amax if case.op_type == "GlobalMaxPool" else torch.mean, tuple(range(2, x.ndim))
    return Peer(lambda x: reduce(x, axes, keepdim=True), [x])


def _scatter_elements(case: Case, *inputs: Tensor) -> Peer:
    axis = case.attributes.get("axis", 0)
    functions = {
        "none": lambda x, indices, updates: x.scatter(axis, indices, updates),
        "add": lambda x, indices, updates: x.scatter_add(axis, indices, updates),
        "max": lambda x, indices, updates: x.scatter_reduce(axis, indices, updates, "amax"),
    }
    return Peer(functions[case.attributes.get("reduction", "none")], inputs)


def _scatter_rows(case: Case, x: Tensor, indices: Tensor, updates: Tensor) -> Peer:
    scatter = {"none": torch.index_copy, "add": torch.index_add}[case.attributes.get("reduction", "none")]
    return Peer(lambda x, rows, updates: scatter(x, 0, rows, updates), [x, indices.squeeze(1), updates])


def _tensor_scatter(case: Case, cache: Tensor, update: Tensor, starts: Tensor) -> Peer:
    positions = starts.view(-1, 1, 1, 1) + torch.arange(update.shape[2], device=starts.device).view(-1, 1)
    return Peer(lambda x, at, update: x.scatter(2, at.expand_as(update), update), [cache, positions, update])


def _unpool(case: Case, x: Tensor, indices: Tensor) -> Peer:
    kernel, stride = case.attributes["kernel_shape"], case.attributes["strides"]
    plane = math.prod((n - 1) * s + k for n, s, k in zip(x.shape[2:], stride, kernel))
    return Peer(lambda x, indices: F.max_unpool2d(x, indices, kernel, stride), [x, indices % plane])


def _roi_align(case: Case, x: Tensor, boxes: Tensor, batch: Tensor) -> Peer | None:
    attributes = case.attributes
    if attributes["mode"] != "avg" or not importlib.util.find_spec("torchvision"):
        return None
    from torchvision.ops import roi_align

    size, ratio = (attributes["output_height"], attributes["output_width"]), attributes["sampling_ratio"]
    rois = torch.cat([batch[:, None].to(boxes.dtype), boxes], dim=1)
    return Peer(lambda x, rois: roi_align(x, rois, size, sampling_ratio=ratio, aligned=True), [x, rois])


def _grid_sample(case: Case, *inputs: Tensor) -> Peer:
    modes = {"linear": "bilinear", "cubic": "bicubic", "nearest": "nearest"}
    mode, padding = modes[case.attributes.get("mode", "linear")], case.attributes.get("padding_mode", "zeros")
    align_corners = bool(case.attributes.get("align_corners"))
    return Peer(lambda x, grid: F.grid_sample(x, grid, mode, padding, align_corners), inputs)


_PEERS: dict[str, Callable[..., Peer | None]] = {
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _pool),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _global_pool),
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_rows,
    "TensorScatter": _tensor_scatter,
    "MaxUnpool": _unpool,
    "RoiAlign": _roi_align,
    "GridSample": _grid_sample,
}


def peer_for(case: Case, inputs: Sequence[Tensor]) -> Peer | None:
    """`inputs` are indexed channels first, however they lie. None if PyTorch has no such operator."""
    return _PEERS[case.op_type](case, *inputs)
