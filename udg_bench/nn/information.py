"""Networks and transforms for auxiliary tasks: mutual information, edge maps and homographies."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class AveragePool(nn.Module):
    """Adaptive average pooling that also works on MPS, where torch's needs sizes that `side` divides."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, maps: Tensor) -> Tensor:
        return self.by_products(maps) if maps.is_mps else F.adaptive_avg_pool2d(maps, self.side)

    def by_products(self, maps: Tensor) -> Tensor:
        """Pool by matrix multiplication, with weights computed on the CPU."""
        rows, columns = (F.adaptive_avg_pool1d(torch.eye(size), self.side).to(maps) for size in maps.shape[2:])
        return rows.T @ maps @ columns


class SmallConvNet(nn.Module):
    """Maps images in [0, 1] to features (B, width), without batch statistics."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 16, 4, stride=4),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(),
            AveragePool(3),
            nn.Flatten(),
            nn.Linear(32 * 3 * 3, width),
        )

    def forward(self, images: Tensor) -> Tensor:
        output: Tensor = self.layers(4 * images - 2)
        return output


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def reverse_gradient(features: Tensor) -> Tensor:
    """Return the same values with the gradient negated."""
    return 2 * features.detach() - features


class InformationConstraints(nn.Module):
    """The two mutual-information terms of DeepAll+MI."""

    def __init__(self, width: int, hidden: int, n_domains: int) -> None:
        super().__init__()
        self.domain_classifier = mlp(width, hidden, n_domains)
        self.image_summary = SmallConvNet(hidden)
        self.critic = mlp(hidden + width, hidden, 1)

    def domain_loss(self, features: Tensor, domains: Tensor) -> Tensor:
        """Compute the adversarial loss, which the classifier minimizes and the encoder maximizes."""
        return F.cross_entropy(self.domain_classifier(reverse_gradient(features)).float(), domains)

    def information(self, summary: Tensor, other: Tensor, features: Tensor) -> Tensor:
        """Compute Deep InfoMax's Jensen-Shannon bound. `summary` is paired with `features`, and `other` is not."""
        paired = self.critic(torch.cat([summary, features], dim=1)).float()
        unpaired = self.critic(torch.cat([other, features], dim=1)).float()
        bound: Tensor = -F.softplus(-paired).mean() - F.softplus(unpaired).mean()
        return bound
