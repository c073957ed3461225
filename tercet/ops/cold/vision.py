"""Image decoding, and the operators of detectors."""

import importlib.util
import io
import itertools
import math

import numpy as np
import onnx_ir as ir

from tercet.errors import require
from tercet.ops.cold.adapter import cold, scalar
from tercet.ops.definition import Call

_IMAGE_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")


def _refuses_without_pillow(node: ir.Node) -> str | None:
    return None if importlib.util.find_spec("PIL") else "decoding images needs Pillow: pip install pillow"


@cold("ImageDecoder", refuses=_refuses_without_pillow)
def image_decoder(call: Call, stream: np.ndarray) -> np.ndarray:
    from PIL import Image

    pixel_format = call.choice("pixel_format", "RGB", "BGR", "Grayscale")
    mode = "L" if pixel_format == "Grayscale" else "RGB"
    try:
        with Image.open(io.BytesIO(stream.tobytes()), formats=_IMAGE_FORMATS) as image:
            pixels = np.atleast_3d(np.array(image.convert(mode)))
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError):
        # The specification asks for an empty image, not an error.
        return np.empty((0, 0, len(mode)), np.uint8)
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels


@cold("NonMaxSuppression")
def non_max_suppression(
    call: Call, boxes: np.ndarray, scores: np.ndarray, *settings: np.ndarray | None
) -> np.ndarray:
    require(boxes.ndim == 3 and boxes.shape[2] == 4, "boxes must have shape [batch, boxes, 4]")
    require(
        scores.ndim == 3 and scores.shape[::2] == boxes.shape[:2],
        f"scores must have shape [{boxes.shape[0]}, classes, {boxes.shape[1]}]",
    )
    given = [None if s is None or not s.size else scalar(s, "each limit") for s in (*settings, *[None] * 3)]
    limit, max_overlap, min_score = given[0] or 0, given[1] or 0.0, given[2]
    require(0 <= max_overlap <= 1, "iou_threshold must be between 0 and 1")
    first, second = boxes[..., :2], boxes[..., 2:]
    if call.choice("center_point_box", 0, 1):
        low, high = first - second / 2, first + second / 2
    else:
        low, high = np.minimum(first, second), np.maximum(first, second)
    # A row for each coordinate, and one for the areas.
    tables = np.concatenate([low, high, (high - low).prod(2, keepdims=True)], 2).transpose(0, 2, 1)
    selected = []
    for image, label in np.ndindex(scores.shape[:2]):
        row = scores[image, label]
        candidates = np.arange(row.size) if min_score is None else np.flatnonzero(row > min_score)
        ranked = candidates[np.argsort(-row[candidates], kind="stable")]
        selected += [(image, label, box) for box in _survivors(tables[image], ranked, limit, max_overlap)]
    return np.array(selected, np.int64).reshape(-1, 3)


def _survivors(table: np.ndarray, ranked: np.ndarray, limit: int, max_overlap: float) -> list[int]:
    """Each step keeps the best box, and drops all that overlap it at once."""
    kept: list[int] = []
    while ranked.size and len(kept) < limit:
        kept.append(ranked[0])
        best, rest = table[:, ranked[:1]], table[:, ranked[1:]]
        sides = np.maximum(np.minimum(best[2:4], rest[2:4]) - np.maximum(best[:2], rest[:2]), 0)
        shared = sides[0] * sides[1]
        ranked = ranked[1:][~(shared / (best[4] + rest[4] - shared) > max_overlap)]
    return kept


@cold("MaxRoiPool")
def max_roi_pool(call: Call, x: np.ndarray, rois: np.ndarray) -> np.ndarray:
    bins = tuple(call["pooled_shape"])
    require(x.ndim == 4, "the input must have 4 axes")
    require(len(bins) == 2 and min(bins) > 0, "pooled_shape must be two positive numbers")
    require(rois.ndim == 2 and rois.shape[1] == 5, "rois must have shape [regions, 5]")
    require(((rois[:, 0] >= 0) & (rois[:, 0] < len(x))).all(), "a batch index is out of range")
    scaled = rois[:, 1:] * call["spatial_scale"]
    require((np.abs(scaled) < 2**30).all(), "a region is not finite, or is too large")
    corners = np.trunc(scaled.astype(np.float64) + np.copysign(0.5, scaled)).astype(np.int64)
    result = np.zeros((len(rois), x.shape[1], *bins), x.dtype)
    for pooled, image, (left, top, right, bottom) in zip(result, rois[:, 0].astype(int), corners.tolist()):
        rows, columns = _bins(top, bottom, bins[0]), _bins(left, right, bins[1])
        for i, j in np.ndindex(bins):
            if (window := x[image, :, rows[i], columns[j]]).size:
                pooled[:, i, j] = window.max((1, 2))
    return result


def _bins(first: int, last: int, count: int) -> list[slice]:
    # In float32, as in ONNX Runtime and Caffe: the rounding decides which pixels a bin holds.
    edges = np.arange(count + 1, dtype=np.float32) * (
        np.float32(max(last - first + 1, 1)) / np.float32(count)
    )
    return [
        slice(max(first + math.floor(start), 0), max(first + math.ceil(end), 0))
        for start, end in itertools.pairwise(edges)
    ]


@cold("DeformConv")
def deform_conv(
    call: Call,
    x: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    bias: np.ndarray | None = None,
    mask: np.ndarray | None = None,
) -> np.ndarray:
    require(x.ndim >= 3 and weights.ndim == x.ndim, "X and W need the same number of axes, at least 3")
    (batch, channels), filters, rank = x.shape[:2], len(weights), x.ndim - 2
    groups, offset_groups, taps = call["group"], call["offset_group"], math.prod(weights.shape[2:])
    require(groups > 0 and filters % groups == 0, "group must divide the output channels")
    require(weights.shape[1] * groups == channels, f"W and group do not suit {channels} input channels")
    require(offset_groups > 0 and channels % offset_groups == 0, "offset_group must divide the channels")
    grid, extents = _regular_taps(call, x.shape[2:], weights.shape[2:])
    for name, tensor, shape in (
        ("offset", offsets, (batch, offset_groups * taps * rank, *extents)),
        ("B", bias, (filters,)),
        ("mask", mask, (batch, offset_groups * taps, *extents)),
    ):
        require(tensor is None or tensor.shape == shape, f"{name} must have shape {list(shape)}")
    outputs, depth = math.prod(extents), weights.shape[1] * taps
    result = np.empty((batch, filters, *extents), x.dtype)
    for n in range(batch):
        places = offsets[n].reshape(offset_groups, taps, rank, outputs) + grid.astype(x.dtype)
        planes = np.split(x[n], offset_groups)
        samples = np.stack([_interpolate(p, where.swapaxes(0, 1)) for p, where in zip(planes, places)])
        if mask is not None:
            samples *= mask[n].reshape(offset_groups, 1, taps, outputs)
        products = weights.reshape(groups, filters // groups, depth) @ samples.reshape(groups, depth, outputs)
        result[n] = products.reshape(filters, *extents)
    return result if bias is None else result + bias.reshape(filters, *[1] * rank)


def _regular_taps(call: Call, image: tuple, kernel: tuple) -> tuple[np.ndarray, list[int]]:
    """Where a plain convolution would read, as [tap, axis, output], and the output's extents."""
    rank = len(image)
    require(tuple(call.get("kernel_shape", kernel)) == kernel, "kernel_shape is not the shape of W")
    strides, dilations = (np.array(call.get(name, [1] * rank)) for name in ("strides", "dilations"))
    pads = np.array(call.get("pads", [0] * 2 * rank))
    require(strides.size == dilations.size == rank == pads.size / 2, f"the attributes must suit {rank} axes")
    require(min(*strides, *dilations, *kernel) > 0, "strides, dilations and the kernel must be positive")
    extents = (image + pads[:rank] + pads[rank:] - dilations * (np.array(kernel) - 1) - 1) // strides + 1
    require((extents > 0).all(), "the kernel is larger than the padded input")
    starts = np.indices(extents).reshape(rank, -1) * strides[:, None] - pads[:rank, None]
    return starts + (np.indices(kernel).reshape(rank, -1).T * dilations)[..., None], extents.tolist()


def _interpolate(planes: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Samples [channel, *image] linearly at [axis, ...], with zeros all around the image."""
    image = planes.shape[1:]
    bordered = np.pad(planes, [(0, 0), *[(1, 2)] * len(image)])
    clipped = np.stack([np.clip(along, -1, extent) for along, extent in zip(places, image)])
    floors = np.floor(np.nan_to_num(clipped))
    fractions, cells = clipped - floors, floors.astype(np.intp) + 1
    total = np.zeros((len(planes), *places.shape[1:]), planes.dtype)
    for corner in np.ndindex((2,) * len(image)):
        weight = math.prod(fraction if far else 1 - fraction for fraction, far in zip(fractions, corner))
        total += weight * bordered[:, *(cell + far for cell, far in zip(cells, corner))]
    return total
