"""AutoAugment (Cubuk et al., 2019) and RandAugment (Cubuk et al., 2020), with torchvision's policies and magnitudes."""

import numpy as np

from . import columns
from .view import View

OPERATIONS = {
    "ShearX": columns.SHEAR_X,
    "ShearY": columns.SHEAR_Y,
    "TranslateX": columns.TRANSLATE_X,
    "TranslateY": columns.TRANSLATE_Y,
    "Rotate": columns.ROTATE,
    "Brightness": columns.BRIGHTNESS,
    "Color": columns.SATURATION,
    "Contrast": columns.CONTRAST,
    "Sharpness": columns.SHARPNESS,
    "Posterize": columns.POSTERIZE,
    "Solarize": columns.THRESHOLD,
    "AutoContrast": columns.AUTOCONTRAST,
    "Equalize": columns.EQUALIZE,
    "Invert": columns.INVERT,
}


def choices(view: View, size: int) -> tuple[np.ndarray, int]:
    """What an image picks from, and how often it picks. Each choice is a list of steps, which `step` describes."""
    if view.policy == "none":
        return np.zeros((0, 0, 4)), 0
    if view.policy == "rand":
        steps = [step(name, name != "Invert", view.rand_magnitude / 30, size) for name in OPERATIONS]
        return np.array(steps)[:, None], view.rand_operations  # it has the identity in place of inverting
    from torchvision.transforms import AutoAugment, AutoAugmentPolicy  # slow to import

    pairs = AutoAugment(AutoAugmentPolicy(view.policy)).policies
    return np.array([[step(name, chance, (bin or 0) / 9, size) for name, chance, bin in pair] for pair in pairs]), 1


def step(name: str, chance: float, strength: float, size: int) -> tuple[float, float, float, float]:
    """The operation, its probability, and two equally likely amounts. `strength` runs from 0 to 1."""
    return OPERATIONS[name], chance, amount(name, strength, size), amount(name, -strength, size)


def amount(name: str, strength: float, size: int) -> float:
    match name:
        case "ShearX" | "ShearY":
            return 0.3 * strength
        case "TranslateX" | "TranslateY":
            return int(150 / 331 * size * strength)
        case "Rotate":
            return 30 * strength
        case "Posterize":
            return 2 ** round(4 * abs(strength))
        case "Solarize":
            return round(255 * (1 - abs(strength)), 4)
    return 1 + 0.9 * strength
