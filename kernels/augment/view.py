"""The description of one augmented view."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class View:
    """In order: crop, flip, colour jitter, grayscale, blur, solarise. `View()` is the unaugmented image."""

    crop: Literal["center", "pad", "resized"] = "center"
    """"center": resize and cut out the middle. "pad": that, zero-padded and cut at random. "resized": a random box."""
    center_fraction: float = 1.0
    """For "center" and "pad": the share of the short side that is kept. 0.875 is Resize(256) + CenterCrop(224)."""
    padding: int = 4
    """For "pad": black pixels added on each side."""
    min_area: float = 0.08
    """For "resized": the smallest share of the image that the box covers. Its aspect ratio is 3/4 to 4/3."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    """The resampling filter, antialiased as in Pillow."""

    flip: float = 0.0
    """Probability of mirroring left to right."""
    jitter: float = 0.0
    """Probability of changing brightness, contrast, saturation and hue, in random order."""
    grayscale: float = 0.0
    """Probability of dropping the colour."""
    blur: float = 0.0
    """Probability of a Gaussian blur."""
    solarize: float = 0.0
    """Probability of inverting the values from 128 up."""

    brightness: float = 0.0
    """Jitter scales brightness by a factor within 1 +- this, and never below 0."""
    contrast: float = 0.0
    """Jitter scales contrast by a factor within 1 +- this, and never below 0."""
    saturation: float = 0.0
    """Jitter scales saturation by a factor within 1 +- this, and never below 0."""
    hue: float = 0.0
    """Jitter turns the hue by up to this share of the colour circle, either way. At most 0.5."""
    blur_sigma: tuple[float, float] = (0.1, 2.0)
    """The range of the blur's standard deviation, in output pixels."""
    blur_window: int = 23
    """The width at which the blur is cut off, in output pixels. Odd."""

    def __post_init__(self) -> None:
        def require(field: str, holds: bool, expected: str) -> None:
            if not holds:
                raise ValueError(f"{field} must be {expected}, not {getattr(self, field)!r}")

        require("crop", self.crop in ("center", "pad", "resized"), "'center', 'pad' or 'resized'")
        require("interpolation", self.interpolation in ("bilinear", "bicubic"), "'bilinear' or 'bicubic'")
        require("padding", self.padding >= 0 and self.padding % 1 == 0, "a whole number, 0 or more")
        for field in ("center_fraction", "min_area"):
            require(field, 0 < getattr(self, field) <= 1, "above 0 and at most 1")
        for field in ("flip", "jitter", "grayscale", "blur", "solarize"):
            require(field, 0 <= getattr(self, field) <= 1, "a probability from 0 to 1")
        for field in ("brightness", "contrast", "saturation"):
            require(field, 0 <= getattr(self, field) < math.inf, "finite and 0 or more")
        require("hue", 0 <= self.hue <= 0.5, "from 0 to 0.5")
        sigma = self.blur_sigma
        require("blur_sigma", len(sigma) == 2 and 0 < sigma[0] <= sigma[1] < math.inf, "a range 0 < low <= high")
        require("blur_window", self.blur_window > 0 and self.blur_window % 2 == 1, "odd and positive")
