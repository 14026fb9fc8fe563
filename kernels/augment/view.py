"""The description of one augmented view."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self


@dataclass(frozen=True)
class View:
    """In order: crop, flip, colour jitter, grayscale, policy, Cutout, blur, solarise, mixing.

    `View()` is the unaugmented image.
    """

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

    max_area: float = 1.0
    """For "resized": the largest share of the image that the box covers."""
    policy: Literal["none", "cifar10", "imagenet", "svhn", "rand"] = "none"
    """One of AutoAugment's three learned policies, or `rand` for RandAugment."""
    policy_fill: int = 0
    """The gray level, 0 to 255, that the policy's shears, shifts and rotations bring in."""
    rand_operations: int = 2
    """How many operations RandAugment applies, 1 to 4."""
    rand_magnitude: int = 9
    """Their strength, 0 to 30."""
    cutout: int = 0
    """The side of a black square around a random pixel, in output pixels. It is cut off at the border."""
    mixup: float = 0.0
    """Blend each image with its neighbour in the batch, by a share from Beta(mixup, mixup). 0 is off."""
    cutmix: float = 0.0
    """Paste in a box of that neighbour, of an area from Beta(cutmix, cutmix). With `mixup`, half get each."""

    @property
    def whole_image_steps(self) -> int:
        """The most that the policy and Cutout take."""
        return {"none": 0, "rand": self.rand_operations}.get(self.policy, 2) + bool(self.cutout)

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)

    @property
    def is_random(self) -> bool:
        chances = self.flip, self.jitter, self.grayscale, self.blur, self.solarize
        return self.crop != "center" or any(chances) or self.whole_image_steps > 0 or self.mixes

    def unmixed(self) -> Self:
        return replace(self, mixup=0.0, cutmix=0.0)

    def __post_init__(self) -> None:
        def require(field: str, holds: bool, expected: str) -> None:
            if not holds:
                raise ValueError(f"{field} must be {expected}, not {getattr(self, field)!r}")

        require("crop", self.crop in ("center", "pad", "resized"), "'center', 'pad' or 'resized'")
        require("interpolation", self.interpolation in ("bilinear", "bicubic"), "'bilinear' or 'bicubic'")
        require("padding", self.padding >= 0 and self.padding % 1 == 0, "a whole number, 0 or more")
        for field in ("center_fraction", "min_area", "max_area"):
            require(field, 0 < getattr(self, field) <= 1, "above 0 and at most 1")
        require("min_area", self.min_area <= self.max_area, f"at most max_area, {self.max_area}")
        for field in ("flip", "jitter", "grayscale", "blur", "solarize"):
            require(field, 0 <= getattr(self, field) <= 1, "a probability from 0 to 1")
        for field in ("brightness", "contrast", "saturation", "mixup", "cutmix"):
            require(field, 0 <= getattr(self, field) < math.inf, "finite and 0 or more")
        require("hue", 0 <= self.hue <= 0.5, "from 0 to 0.5")
        policies = "none", "cifar10", "imagenet", "svhn", "rand"
        require("policy", self.policy in policies, f"one of {', '.join(policies)}")
        bounds = {"policy_fill": (0, 255), "rand_operations": (1, 4), "rand_magnitude": (0, 30), "cutout": (0, 2048)}
        for field, (low, high) in bounds.items():
            require(field, getattr(self, field) in range(low, high + 1), f"a whole number from {low} to {high}")
        sigma = self.blur_sigma
        require("blur_sigma", len(sigma) == 2 and 0 < sigma[0] <= sigma[1] < math.inf, "a range 0 < low <= high")
        require("blur_window", self.blur_window > 0 and self.blur_window % 2 == 1, "odd and positive")
