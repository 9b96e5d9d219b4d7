"""A small classifier that measures the value of labeled 32-pixel images as training data."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTHS, EPOCHS, BATCH_SIZE, MAX_SHIFT = (3, 32, 64, 128, 256), 30, 100, 3


def _create_network() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(WIDTHS):
        layers += [
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTHS[-1], 10))


def _augment_batch(rgb: Tensor) -> Tensor:
    """Flip half of the images horizontally, and translate all of them."""
    top, left = torch.randint(2 * MAX_SHIFT + 1, (2,)).tolist()
    rgb = torch.cat([rgb[: len(rgb) // 2].flip(3), rgb[len(rgb) // 2 :]])
    return F.pad(rgb, [MAX_SHIFT] * 4, "reflect")[..., top : top + 32, left : left + 32]


def train_and_predict(
    rgb: Tensor, labels: Tensor, test_images: Tensor, device: torch.device, seed: int
) -> Tensor:
    """Train from scratch, and return the predicted class of each test image."""
    torch.manual_seed(seed)
    network, rgb, labels = _create_network().to(device), rgb.to(device), labels.to(device)
    batches = [
        batch for _ in range(EPOCHS) for batch in torch.randperm(len(rgb)).to(device).split(BATCH_SIZE)
    ]
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        F.cross_entropy(network(_augment_batch(rgb[batch])), labels[batch], label_smoothing=0.1).backward()
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        return network.eval()(test_images.to(device)).argmax(1).cpu()
