"""How features lie and how they move: class means, linear CKA, the spectrum and collapse."""

import torch
import torch.nn.functional as F
from torch import Tensor


def class_means(features: Tensor, labels: Tensor) -> Tensor:
    members = F.one_hot(labels).float()
    return members.T @ features / members.sum(0)[:, None].clamp_min(1)


def nearest_mean(features: Tensor, means: Tensor) -> Tensor:
    return torch.cdist(features, means).argmin(1)


def centred(features: Tensor) -> Tensor:
    """Centred columns, scaled so that |X'X| = 1."""
    x = features.double() - features.double().mean(0)
    return (x / (x.T @ x).norm().sqrt().clamp_min(1e-150)).float()


def linear_cka(x: Tensor, y: Tensor) -> float:
    """|X'Y|^2 / (|X'X| |Y'Y|) (Kornblith et al., 2019), of features that have been `centred`."""
    return float((x.T @ y).double().square().sum())


def collapse(features: Tensor) -> dict[str, float]:
    """Of the unit features. Both fall to 0 and 1 when all images map to one point.

    The spread is their root mean square distance from their mean (Chen and He, 2021, times the root of the width). The
    effective rank is the exponential of the entropy of their singular values (Garrido et al., 2023).
    """
    unit = F.normalize(features.cpu().double(), dim=1)
    gram = unit @ unit.T if len(unit) < unit.shape[1] else unit.T @ unit
    singular = torch.linalg.eigvalsh(gram).clamp_min(0).sqrt()
    entropy = torch.special.entr(singular / singular.sum().clamp_min(1e-300)).sum()
    return {"spread": float(unit.var(0, correction=0).sum().sqrt()), "effective_rank": float(entropy.exp())}


def spectrum(features: Tensor) -> dict[str, object]:
    """The covariance's eigenvalues, largest first, and how many of them hold 95% of the variance."""
    eigenvalues = torch.linalg.eigvalsh(features.double().T.cov().cpu()).flip(0).clamp_min(0)
    holding_95 = int((eigenvalues.cumsum(0) < 0.95 * eigenvalues.sum()).sum()) + 1
    return {"eigenvalues": [float(f"{value:.5g}") for value in eigenvalues.tolist()], "holding_95_percent": holding_95}
