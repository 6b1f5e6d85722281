"""The models of `examples/models`, written again as ordinary PyTorch modules that share no code with them.

`twin(name, parameters, statistics)` takes the arrays of `MODELS[name].initialise()`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

Tensor = Any


class Branches(nn.ModuleList):
    def __init__(self, *branches: nn.Module) -> None:
        super().__init__(branches)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], dim=1)


def _global_average() -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def _darknet_unit(inputs: int, outputs: int, size: int = 3) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1, inplace=True))


def _darknet_stage(inputs: int, bottlenecks: int) -> nn.Module:
    layers = [nn.MaxPool2d(2), _darknet_unit(inputs, 2 * inputs)]
    for _ in range(bottlenecks):
        layers += [_darknet_unit(2 * inputs, inputs, 1), _darknet_unit(inputs, 2 * inputs)]
    return nn.Sequential(*layers)


def _darknet_front() -> nn.Module:
    return nn.Sequential(_darknet_unit(3, 32), *map(_darknet_stage, (32, 64, 128, 256), (0, 1, 1, 2)))


def darknet19() -> nn.Module:
    return nn.Sequential(_darknet_front(), _darknet_stage(512, 2), nn.Conv2d(1024, 1000, 1), _global_average())


class Reorg(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x[:, :, row::2, column::2] for row in (0, 1) for column in (0, 1)], dim=1)


def yolov2() -> nn.Module:
    coarse = nn.Sequential(_darknet_stage(512, 2), _darknet_unit(1024, 1024), _darknet_unit(1024, 1024))
    return nn.Sequential(
        _darknet_front(), Branches(Reorg(), coarse), _darknet_unit(3072, 1024), nn.Conv2d(1024, 125, 1)
    )


def dense_encoder() -> nn.Module:
    layers, channels = [nn.Conv2d(1, 8, 5, stride=2, padding=2), nn.MaxPool2d(3, stride=1, padding=1)], 8
    for side in (14, 7):
        for _ in range(3):
            norm = [nn.Flatten(), nn.BatchNorm1d(channels * side * side), nn.Unflatten(1, (channels, side, side))]
            grown = nn.Sequential(*norm, nn.LeakyReLU(0.01), nn.Conv2d(channels, 12, 3, padding=1))
            layers.append(Branches(nn.Identity(), grown))
            channels += 12
        layers += [nn.Conv2d(channels, channels // 2, 1), nn.AvgPool2d(3, stride=2, padding=1)]
        channels //= 2
    return nn.Sequential(*layers, nn.Flatten())


def _unit(inputs: int, outputs: int, size: Any, stride: int = 1, valid: bool = False) -> nn.Module:
    padding = 0 if valid or stride > 1 else tuple(int(extent) // 2 for extent in np.broadcast_to(size, 2))
    conv = nn.Conv2d(inputs, outputs, size, stride, padding, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def vgg16() -> nn.Module:
    layers, inputs = [], 3
    for stage in [64] * 2, [128] * 2, [256] * 3, [512] * 3, [512] * 3:
        layers += [*map(_unit, [inputs, *stage], stage, [3] * len(stage)), nn.MaxPool2d(2)]
        inputs = stage[-1]
    layers.append(nn.Flatten())
    for inputs in 25088, 4096:
        layers += [nn.Linear(inputs, 4096), nn.BatchNorm1d(4096), nn.ReLU(inplace=True), nn.Dropout(0.5)]
    return nn.Sequential(*layers, nn.Linear(4096, 10), nn.Softmax(dim=1))


def _path(inputs: int, *steps: tuple[Any, ...]) -> nn.Module:
    """Build one branch of a block. Each step has the arguments of `_unit`, from `outputs` on."""
    return nn.Sequential(*[_unit(width, *step) for width, step in zip([inputs, *[s[0] for s in steps]], steps)])


def _pooled(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.AvgPool2d(3, stride=1, padding=1), _unit(inputs, outputs, 1))


def _inception_a() -> nn.Module:
    return Branches(
        _unit(384, 96, 1), _path(384, (64, 1), (96, 3)), _path(384, (64, 1), (96, 3), (96, 3)), _pooled(384, 96)
    )


def _inception_b() -> nn.Module:
    return Branches(
        _unit(1024, 384, 1),
        _path(1024, (192, 1), (224, (1, 7)), (256, (7, 1))),
        _path(1024, (192, 1), (192, (7, 1)), (224, (1, 7)), (224, (7, 1)), (256, (1, 7))),
        _pooled(1024, 128),
    )


def _inception_c() -> nn.Module:
    return Branches(
        _unit(1536, 256, 1),
        nn.Sequential(_unit(1536, 384, 1), Branches(_unit(384, 256, (1, 3)), _unit(384, 256, (3, 1)))),
        nn.Sequential(
            _path(1536, (384, 1), (448, (1, 3)), (512, (3, 1))),
            Branches(_unit(512, 256, (3, 1)), _unit(512, 256, (1, 3))),
        ),
        _pooled(1536, 256),
    )


def inception_v4() -> nn.Module:
    return nn.Sequential(
        _path(3, (32, 3, 2), (32, 3, 1, True), (64, 3)),
        Branches(nn.MaxPool2d(3, 2), _unit(64, 96, 3, 2)),
        Branches(
            _path(160, (64, 1), (96, 3, 1, True)), _path(160, (64, 1), (64, (7, 1)), (64, (1, 7)), (96, 3, 1, True))
        ),
        Branches(nn.MaxPool2d(3, 2), _unit(192, 192, 3, 2)),
        *[_inception_a() for _ in range(4)],
        Branches(_unit(384, 384, 3, 2), _path(384, (192, 1), (224, 3), (256, 3, 2)), nn.MaxPool2d(3, 2)),
        *[_inception_b() for _ in range(7)],
        Branches(
            _path(1024, (192, 1), (192, 3, 2)),
            _path(1024, (256, 1), (256, (1, 7)), (320, (7, 1)), (320, 3, 2)),
            nn.MaxPool2d(3, 2),
        ),
        *[_inception_c() for _ in range(3)],
        _global_average(),
        nn.Dropout(0.2),
        nn.Linear(1536, 1000),
    )


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    if inputs == outputs:
        return nn.Identity()
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    expansion = 1

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.downsample = _shortcut(inputs, width, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


class Bottleneck(nn.Module):
    expansion = 4

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)
        self.downsample = _shortcut(inputs, 4 * width, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).relu_()
        return self.bn3(self.conv3(y)).add_(self.downsample(x)).relu_()


def resnet(block: Any, counts: tuple[int, ...], imagenet: bool) -> nn.Module:
    """Build a ResNet. With `imagenet`, its state dict has the keys of a torchvision or timm checkpoint."""
    network, inputs = nn.Sequential(), 64
    network.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3 if imagenet else 0, bias=False)
    network.bn1, network.relu = nn.BatchNorm2d(64), nn.ReLU(inplace=True)
    network.pool = nn.MaxPool2d(3, stride=2, padding=1 if imagenet else 0)
    for number, width, stride, count in zip((1, 2, 3, 4), (64, 128, 256, 512), (1, 2, 2, 2), counts):
        rest = [block(width * block.expansion, width, 1) for _ in range(count - 1)]
        network.add_module(f"layer{number}", nn.Sequential(block(inputs, width, stride), *rest))
        inputs = width * block.expansion
    network.average = _global_average()
    if imagenet:
        network.fc = nn.Linear(inputs, 1000)
    else:
        network.head = nn.Sequential(nn.Linear(inputs, 50), nn.ReLU(), nn.Dropout(0.5), nn.Linear(50, 6))
    return network


class TiedAutoencoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(1, 16, 6, stride=2, padding=2, bias=False), nn.BatchNorm2d(16)
        self.conv2, self.bn2 = nn.Conv2d(16, 32, 3, bias=False), nn.BatchNorm2d(32)
        self.conv3, self.bn3 = nn.Conv2d(32, 64, 4, stride=2, bias=False), nn.BatchNorm2d(64)
        self.conv4, self.bn4 = nn.Conv2d(64, 32, 5, bias=False), nn.BatchNorm2d(32)
        self.bn5, self.bn6, self.bn7 = nn.BatchNorm2d(64), nn.BatchNorm2d(32), nn.BatchNorm2d(16)

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x)).relu_()
        x = self.bn2(self.conv2(x)).relu_()
        x = self.bn3(self.conv3(x)).relu_()
        x = self.bn4(self.conv4(x))
        x = self.bn5(functional.conv_transpose2d(x, self.conv4.weight)).relu_()
        x = self.bn6(functional.conv_transpose2d(x, self.conv3.weight, stride=2)).relu_()
        x = self.bn7(functional.conv_transpose2d(x, self.conv2.weight)).relu_()
        return functional.conv_transpose2d(x, self.conv1.weight, stride=2, padding=2).sigmoid()


TWINS: dict[str, Callable[[], nn.Module]] = {
    "darknet19": darknet19,
    "yolov2": yolov2,
    "dense_encoder": dense_encoder,
    "vgg16": vgg16,
    "inception_v4": inception_v4,
    "resnet50": partial(resnet, Bottleneck, (3, 4, 6, 3), imagenet=False),
    "resnet152": partial(resnet, Bottleneck, (3, 8, 36, 3), imagenet=False),
    "autoencoder": TiedAutoencoder,
    "imagenet_resnet18": partial(resnet, BasicBlock, (2, 2, 2, 2), imagenet=True),
    "imagenet_resnet50": partial(resnet, Bottleneck, (3, 4, 6, 3), imagenet=True),
}


def running_statistics(module: nn.Module) -> list[Tensor]:
    return [buffer for buffer in module.buffers() if buffer.is_floating_point()]


def twin(name: str, parameters: dict[str, np.ndarray], statistics: dict[str, np.ndarray]) -> nn.Module:
    """Return the named model in evaluation mode, with copies of the arrays.

    They are matched in the order of first use.
    """
    module = TWINS[name]().to(torch.tensor(next(iter(parameters.values()))).dtype)
    tensors = [*module.parameters(), *running_statistics(module)]
    for tensor, (key, array) in zip(tensors, (parameters | statistics).items(), strict=True):
        # PyTorch keeps per-pixel batch norm flat.
        values = array.ravel() if array.ndim == 3 else array
        if values.shape != tensor.shape:
            raise ValueError(f"{key} has shape {array.shape}, where the twin of {name} has {tuple(tensor.shape)}.")
        tensor.detach().copy_(torch.tensor(values))
    return module.eval()


def loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the mean loss of a batch: cross-entropy for class numbers, and otherwise half of the squared distance."""
    if targets.is_floating_point():
        return functional.mse_loss(outputs, targets, reduction="sum") / (2 * len(outputs))
    return functional.cross_entropy(outputs, targets)


def infer(module: nn.Module, x: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        return module.eval()(torch.tensor(x)).numpy()


def differentiate(
    module: nn.Module, x: np.ndarray, targets: np.ndarray, mask: Callable[[np.ndarray, float], np.ndarray]
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray], list[np.ndarray]]:
    """Return the training outputs, loss, gradients and new running statistics.

    Dropout multiplies by `mask(ones, ratio)`.
    """

    def masked(dropout: nn.Module, inputs: tuple[Tensor], _: Tensor) -> Tensor:
        return inputs[0] * torch.tensor(mask(torch.ones_like(inputs[0]).numpy(), dropout.p))

    hooks = [layer.register_forward_hook(masked) for layer in module.modules() if isinstance(layer, nn.Dropout)]
    y = module.train()(torch.tensor(x))
    value = loss(y, torch.tensor(targets))
    for hook in hooks:
        hook.remove()
    gradients = [gradient.numpy() for gradient in torch.autograd.grad(value, list(module.parameters()))]
    return y.detach().numpy(), value.detach().numpy(), gradients, [s.numpy() for s in running_statistics(module)]


def optimised(parameter: np.ndarray, gradient: np.ndarray, adam: bool, rate: float, momentum: float) -> np.ndarray:
    """Return the parameter after a first step of Adam, or of SGD with `momentum`."""
    tensor = torch.tensor(parameter)
    tensor.grad = torch.tensor(gradient, dtype=tensor.dtype)
    (torch.optim.Adam([tensor], rate) if adam else torch.optim.SGD([tensor], rate, momentum)).step()
    return tensor.numpy()


def pretrained(depth: int, weights: dict[str, np.ndarray]) -> nn.Module:
    """Return an ImageNet ResNet-18 or -50, loaded by PyTorch itself from a checkpoint's names."""
    module = TWINS[f"imagenet_resnet{depth}"]()
    module.load_state_dict({key: torch.tensor(array) for key, array in weights.items()})
    return module.eval()
