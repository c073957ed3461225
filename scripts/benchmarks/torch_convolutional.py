"""Convolutional networks in plain PyTorch, with random weights that keep activations near unit size."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Activation = Callable[[], nn.Module]


def _convolution(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1, then: Activation = nn.Identity
) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), then())


class _Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module, then: Activation = nn.Identity) -> None:
        super().__init__()
        self.branch, self.shortcut, self.then = branch, shortcut, then()

    def forward(self, x: Tensor) -> Tensor:
        return self.then(self.branch(x) + self.shortcut(x))


class _SqueezeExcite(nn.Sequential):
    def __init__(self, channels: int) -> None:
        squeezed = 8 * -(-channels // 32)
        narrow, wide = nn.Conv2d(channels, squeezed, 1), nn.Conv2d(squeezed, channels, 1)
        super().__init__(nn.AdaptiveAvgPool2d(1), narrow, nn.ReLU(), wide, nn.Hardsigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x)


def _calibrated(network: nn.Module) -> nn.Module:
    """Gives each BatchNorm the statistics of its inputs on noise, as training would have."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
            nn.init.uniform_(layer.weight, 0.5, 1)
            nn.init.normal_(layer.bias, 0.5, 0.2)
    with torch.no_grad():
        network.train()(torch.randn(4, 3, 96, 96))
    return network.eval()


def _classifier(*layers: nn.Module) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), *layers]


def tiny() -> nn.Module:
    stem = _convolution(3, 8, 3, then=nn.ReLU)
    return _calibrated(nn.Sequential(stem, nn.MaxPool2d(3, 2, 1), *_classifier(nn.Linear(8, 10))))


def resnet50() -> nn.Module:
    layers, inputs = [_convolution(3, 64, 7, 2, then=nn.ReLU), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for stride in (first_stride, *[1] * (blocks - 1)):
            branch = nn.Sequential(
                _convolution(inputs, width, 1, then=nn.ReLU),
                _convolution(width, width, 3, stride, then=nn.ReLU),
                _convolution(width, 4 * width, 1),
            )
            shortcut = nn.Identity() if inputs == 4 * width else _convolution(inputs, 4 * width, 1, stride)
            layers.append(_Residual(branch, shortcut, nn.ReLU))
            inputs = 4 * width
    return _calibrated(nn.Sequential(*layers, *_classifier(nn.Linear(inputs, 1000))))


# Kernel, expanded channels, output channels, squeeze-and-excite, activation and stride.
_MOBILENET_V3_LARGE = (
    (3, 16, 16, False, nn.ReLU, 1),
    (3, 64, 24, False, nn.ReLU, 2),
    (3, 72, 24, False, nn.ReLU, 1),
    (5, 72, 40, True, nn.ReLU, 2),
    *[(5, 120, 40, True, nn.ReLU, 1)] * 2,
    (3, 240, 80, False, nn.Hardswish, 2),
    (3, 200, 80, False, nn.Hardswish, 1),
    *[(3, 184, 80, False, nn.Hardswish, 1)] * 2,
    (3, 480, 112, True, nn.Hardswish, 1),
    (3, 672, 112, True, nn.Hardswish, 1),
    (5, 672, 160, True, nn.Hardswish, 2),
    *[(5, 960, 160, True, nn.Hardswish, 1)] * 2,
)


def mobilenet_v3() -> nn.Module:
    layers, inputs = [_convolution(3, 16, 3, 2, then=nn.Hardswish)], 16
    for kernel, expanded, outputs, excites, activation, stride in _MOBILENET_V3_LARGE:
        block = nn.Sequential(
            nn.Identity() if expanded == inputs else _convolution(inputs, expanded, 1, then=activation),
            _convolution(expanded, expanded, kernel, stride, expanded, activation),
            _SqueezeExcite(expanded) if excites else nn.Identity(),
            _convolution(expanded, outputs, 1),
        )
        layers.append(_Residual(block, nn.Identity()) if stride == 1 and inputs == outputs else block)
        inputs = outputs
    head = _classifier(nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000))
    return _calibrated(nn.Sequential(*layers, _convolution(inputs, 960, 1, then=nn.Hardswish), *head))


class _ExportedRoiAlign(torch.autograd.Function):
    """Lets the head be exported without torchvision. The tracer needs only the shape of the result."""

    @staticmethod
    def forward(context: Any, x: Tensor, boxes: Tensor, images: Tensor, side: int) -> Tensor:
        return x.new_zeros(boxes.shape[0], x.shape[1], side, side)

    @staticmethod
    def symbolic(graph: Any, x: Any, boxes: Any, images: Any, side: int) -> Any:
        sampling = {"sampling_ratio_i": DetectorHead.SAMPLES, "spatial_scale_f": 1 / DetectorHead.STRIDE}
        return graph.op("RoiAlign", x, boxes, images, output_height_i=side, output_width_i=side, **sampling)


class DetectorHead(nn.Module):
    """Mask R-CNN's box and mask branches, on one level of features. `images` says whose each box is."""

    CHANNELS, CLASSES, STRIDE, SAMPLES = 256, 81, 16, 2

    def __init__(self) -> None:
        super().__init__()
        width, hidden = self.CHANNELS, 1024

        def convolutions(count: int) -> list[nn.Module]:
            return [layer for _ in range(count) for layer in (nn.Conv2d(width, width, 3, 1, 1), nn.ReLU())]

        self.neck = nn.Sequential(*convolutions(1))
        self.trunk = nn.Sequential(
            nn.Flatten(), nn.Linear(width * 7 * 7, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
        )
        self.scores, self.deltas = nn.Linear(hidden, self.CLASSES), nn.Linear(hidden, 4 * self.CLASSES)
        upsampling = (nn.ConvTranspose2d(width, width, 2, 2), nn.ReLU())
        self.masks = nn.Sequential(*convolutions(4), *upsampling, nn.Conv2d(width, self.CLASSES, 1))
        for layer in self.modules():
            if hasattr(layer, "weight"):
                nn.init.kaiming_normal_(layer.weight)

    def _crops(self, x: Tensor, boxes: Tensor, images: Tensor, side: int) -> Tensor:
        if torch.jit.is_tracing():
            return _ExportedRoiAlign.apply(x, boxes, images, side)
        from torchvision.ops import roi_align

        rois = torch.cat([images[:, None].to(boxes.dtype), boxes], dim=1)
        return roi_align(x.float(), rois, side, 1 / self.STRIDE, self.SAMPLES, aligned=True).to(x.dtype)

    def forward(self, features: Tensor, boxes: Tensor, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = self.neck(features)
        summary = self.trunk(self._crops(x, boxes, images, 7))
        masks = self.masks(self._crops(x, boxes, images, 14))
        return self.scores(summary).softmax(1), self.deltas(summary), masks.sigmoid()
