"""How features lie and how they move: class means, linear CKA and the spectrum."""

import torch
import torch.nn.functional as F
from torch import Tensor


def class_means(features: Tensor, labels: Tensor) -> Tensor:
    members = F.one_hot(labels).float()
    return members.T @ features / members.sum(0)[:, None]


def nearest_mean(features: Tensor, means: Tensor) -> Tensor:
    return torch.cdist(features, means).argmin(1)


def linear_cka(x: Tensor, y: Tensor) -> float:
    """|X'Y|^2 / (|X'X| |Y'Y|) with centred columns (Kornblith et al., 2019)."""
    x, y = (features.double() - features.double().mean(0) for features in (x, y))
    return float((x.T @ y).norm().square() / ((x.T @ x).norm() * (y.T @ y).norm()).clamp_min(1e-300))


def spectrum(features: Tensor) -> dict[str, object]:
    """The covariance's eigenvalues, largest first, and how many of them hold 95% of the variance."""
    eigenvalues = torch.linalg.eigvalsh(features.double().T.cov().cpu()).flip(0).clamp_min(0)
    holding_95 = int((eigenvalues.cumsum(0) < 0.95 * eigenvalues.sum()).sum()) + 1
    return {"eigenvalues": [float(f"{value:.5g}") for value in eigenvalues.tolist()], "holding_95_percent": holding_95}
