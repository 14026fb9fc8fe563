"""AutoAugment, RandAugment, Cutout and mixing: torchvision's choices and, given the choices, its pixels."""

import math
from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as F
from scipy import stats
from test_augment_render import batch, gray_levels, noise, on_cpu, renderer, with_triton  # noqa: F401  (a fixture)
from torchvision.transforms import AutoAugment, AutoAugmentPolicy, RandAugment
from torchvision.transforms.autoaugment import _apply_op

from onward.kernels.augment import View, columns, draw, mixed_labels
from onward.kernels.augment.policies import OPERATIONS

NAMES = {operation: name for name, operation in OPERATIONS.items()}
FILL = 128


def steps_of(row):
    steps = range(int(row[columns.COLOUR_STEPS]), int(row[columns.STEPS]))
    return [(int(row[columns.OPERATION + step]), float(row[columns.AMOUNT + step])) for step in steps]


def magnitude(name, amount):
    """torchvision's, from ours."""
    if name in ("Brightness", "Color", "Contrast", "Sharpness"):
        return amount - 1
    return {"Posterize": 8 - math.log2(max(amount, 1)), "AutoContrast": 0, "Equalize": 0, "Invert": 0}.get(name, amount)


def expected_pixels(image, row, side):
    picture = F.to_pil_image(image.permute(2, 0, 1))
    for operation, amount in steps_of(row):
        if operation == columns.CUTOUT:
            y, x = (place - side // 2 for place in divmod(int(amount), picture.width))
            picture.paste(0, (x, y, x + side, y + side))
        else:
            name = NAMES[operation]
            nudge = 2e-4 * name.startswith("Shear")  # decides between two equally near pixels
            picture = _apply_op(picture, name, magnitude(name, amount) + nudge, F.InterpolationMode.NEAREST, [FILL] * 3)
    return F.pil_to_tensor(picture).float()


def dim(image):
    return image // 2 + 40  # so that autocontrast has work to do


@pytest.mark.parametrize("size", [24, 35])
def test_each_operation_gives_torchvisions_pixels(renderer, size):  # noqa: F811
    view = View(policy="rand", rand_operations=1, policy_fill=FILL, cutout=7)
    amounts = {"Shear": (-0.3, 0.2), "Trans": (-5, 9), "Rotat": (-30, 40 / 3), "Poste": (2, 16), "Solar": (255, 113.3)}
    steps = [(number, amount) for number, name in NAMES.items() for amount in amounts.get(name[:5], (0.3, 1.8))]
    steps = steps[size % 2 :: 2]
    images = [dim(image) for image in noise([(size, size)] * len(steps))]
    pool, rows, table = batch(images, [view], size)
    table[:, 0, columns.STEPS] = 2
    table[:, 0, columns.OPERATION], table[:, 0, columns.AMOUNT] = torch.tensor(steps).T
    table[:, 0, columns.OPERATION + 1] = columns.CUTOUT
    table[:, 0, columns.AMOUNT + 1] = torch.linspace(0, size**2 - 1, len(steps)).round()
    found = gray_levels(renderer(pool, rows, table, [view], size))
    for ours, row, parameters, (operation, _) in zip(found, rows, table[:, 0], steps, strict=True):
        wrong = (ours - expected_pixels(images[row], parameters, 7)).abs() > 1.6  # Pillow rounds twice in a blend
        assert wrong.float().mean() <= (0.01 if operation == columns.ROTATE else 0), NAMES[operation]


@pytest.mark.parametrize("renderer", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_triton_follows_numba_through_every_stage(renderer):  # noqa: F811
    views = [View(jitter=0.8, contrast=0.4, policy="rand", rand_operations=3, cutout=9, blur=0.5), View(flip=0.5)]
    arguments = *batch(noise([(33, 33)] * 3), views, 33), views, 33
    assert ((gray_levels(renderer(*arguments)) - gray_levels(on_cpu(*arguments))).abs() > 0.1).float().mean() < 0.002


def test_the_kernel_compiles_without_spilling(compile_for):
    views = [View(policy="cifar10")]
    _, first, second = compile_for(90, with_triton, *batch(noise([(8, 8)]), views, 32), views, 32, torch.bfloat16)
    assert first == second and first.name == "step_kernel"
    assert first.spilled_bytes <= 32  # the stack on which sin and cos reduce angles far larger than ours


def drawn(view, images=20_000, size=32):
    return draw([view], np.full((images, 2), size), np.arange(images), (0,), size)[:, 0].numpy()


@pytest.mark.parametrize("policy", ["cifar10", "imagenet", "svhn", "rand"])
def test_choices_are_as_likely_as_torchvisions(policy):
    if policy == "rand":
        space = RandAugment()._augmentation_space(31, (32, 32))
        choices = [[(a, a != "Identity", 9), (b, b != "Identity", 9)] for a, b in product(space, space)]
    else:
        choices = AutoAugment(AutoAugmentPolicy(policy)).policies
        space = AutoAugment()._augmentation_space(10, (32, 32))

    def outcomes(name, chance, index):
        values, is_signed = space[name]
        value = float(values[index]) if values.ndim else 0
        value = int(value) if name.startswith("Translate") else value
        signs = (1, -1) if is_signed else (1,)
        return [((), 1 - chance), *((((name, round(sign * value, 2)),), chance / len(signs)) for sign in signs)]

    chances = Counter()
    for first, second in choices:
        for (a, of_a), (b, of_b) in product(outcomes(*first), outcomes(*second)):
            chances[a + b] += of_a * of_b / len(choices)
    counts = Counter(
        tuple((NAMES[operation], round(magnitude(NAMES[operation], amount), 2)) for operation, amount in steps_of(row))
        for row in drawn(View(policy=policy))
    )
    assert counts.keys() == (+chances).keys()
    assert stats.chisquare([*counts.values()], [20_000 * chances[key] for key in counts]).pvalue > 1e-3


def test_shares_follow_the_beta_distribution_and_half_the_images_get_each_kind():
    assert stats.kstest(drawn(View(mixup=0.8))[:, columns.MIXED_SHARE], stats.beta(0.8, 0.8).cdf).pvalue > 1e-3
    both = drawn(View(mixup=1, cutmix=1), size=200)
    top, left, bottom, right = both[both[:, columns.MIXED_SHARE] == 0, columns.MIXED_BOX : columns.MIXED_BOX + 4].T
    assert len(top) == pytest.approx(10_000, rel=0.03)
    # A side of s, cut off at the border, keeps s - s^2 / 4 on average, and s^2 is uniform.
    assert np.mean((bottom - top) * (right - left)) / 200**2 == pytest.approx(1 / 2 - 1 / 5 + 1 / 48, rel=0.03)


@pytest.mark.parametrize("renderer", ["numba", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_mixed_image_holds_as_much_of_its_partner_as_its_label_says(renderer):  # noqa: F811
    views, shades = [View(mixup=1, cutmix=1), View()], torch.arange(16) * 16
    pool, rows, table = batch([torch.full((9, 9, 3), shade, dtype=torch.uint8) for shade in shades], views, 12)
    mixed, plain = gray_levels(renderer(pool, rows, table, views, 12)).chunk(2)
    labels = mixed_labels(rows, table[:, 0], 12, 16)
    torch.testing.assert_close(mixed.mean((1, 2, 3)), labels @ shades.float(), atol=0.01, rtol=0)
    torch.testing.assert_close(plain.mean((1, 2, 3)), shades[rows].float(), atol=0.01, rtol=0)
    assert len(labels.amax(1).unique()) > 10 and 2 < (mixed.std((1, 2, 3)) > 0.1).sum() < 14
    assert all(labels[i, rows[i]] + labels[i, rows[i ^ 1]] == pytest.approx(1) for i in range(16))
    with pytest.raises(ValueError, match="even number"):
        renderer(pool, rows[:3], table[:3], views, 12)
