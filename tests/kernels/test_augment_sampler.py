"""The sampler is stateless, and its choices follow torchvision's distributions."""

import collections
import dataclasses
import itertools
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision import transforms

from onward.kernels.augment import View, columns, draw

STRONG = View(
    crop="resized",
    flip=0.5,
    jitter=0.8,
    grayscale=0.2,
    blur=0.4,
    solarize=0.1,
    brightness=1.3,
    contrast=0.4,
    saturation=0.2,
    hue=0.1,
)
BOX = [axis + column for column in (columns.START, columns.EXTENT) for axis in (columns.VERTICAL, columns.HORIZONTAL)]
UNLIKELY = 1e-4  # the p-value below which two samples count as different; every seed is fixed


def sample(view, shape=(32, 32), count=20_000, key=(0,)):
    return draw([view], np.tile(shape, (count, 1)), np.arange(count), key, 32)[:, 0].numpy()


def assert_alike(ours, theirs):
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > UNLIKELY


def operations(table):
    return table[:, columns.OPERATION : columns.OPERATION + 4].astype(int)


def test_a_row_depends_only_on_its_own_position_and_size():
    random = np.random.default_rng(0)
    sizes, positions = random.integers(8, 500, (100, 2)), random.integers(0, 2**40, 100)
    whole = draw([STRONG, View(crop="pad")], sizes, positions, (1, 2), 32)
    part = random.permutation(100)[:30]
    assert torch.equal(draw([STRONG, View(crop="pad")], sizes[part], positions[part], (1, 2), 32), whole[part])
    assert torch.equal(draw([STRONG], sizes.astype(np.int32), positions, np.array([1, 2]), 32), whole[:, :1])
    assert draw([STRONG], sizes[:0], positions[:0], (1, 2), 32).shape == (0, 1, columns.COUNT)


def test_no_two_keys_views_or_positions_share_a_draw():
    keys = [(0,), (0, 0), (0, 1), (1, 0), (1, 11), (11, 1), (-1,), (2**70,)]
    tables = [draw([STRONG] * 3, np.full((200, 2), 5000), np.arange(200), key, 32) for key in keys]
    rows = torch.cat(tables).flatten(0, 1)
    assert len(rows.unique(dim=0)) == len(rows)


def test_changing_one_field_leaves_the_other_choices():
    before, after = sample(STRONG, count=200), sample(dataclasses.replace(STRONG, blur=0.0), count=200)
    assert set(np.flatnonzero((before != after).any(axis=0))) == {columns.BLUR_SIGMA, columns.BLUR_RADIUS}


@pytest.mark.parametrize(
    ("shape", "min_area"), [((32, 32), 0.2), ((300, 400), 0.08), ((400, 267), 0.6), ((8, 8), 0.9), ((30, 400), 0.08)]
)
def test_boxes_follow_random_resized_crop(shape, min_area):
    torch.manual_seed(0)
    image = torch.empty(3, *shape)
    theirs = [transforms.RandomResizedCrop.get_params(image, (min_area, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    ours = sample(View(crop="resized", min_area=min_area), shape)[:, BOX].astype(int)

    def measures(boxes):
        top, left, height, width = np.transpose(boxes)
        return top, left, height, width, height * width, width / height, top + height, left + width

    for pair in zip(measures(ours), measures(theirs), strict=True):
        assert_alike(*pair)
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:] <= shape).all()


@pytest.mark.parametrize("shape", [(10, 301), (301, 11), (1, 50)])
def test_a_box_that_never_fits_falls_back_as_torchvision_does(shape):
    expected = transforms.RandomResizedCrop.get_params(torch.empty(3, *shape), (0.9, 1), (3 / 4, 4 / 3))
    assert (sample(View(crop="resized", min_area=0.9), shape, 10)[:, BOX] == expected).all()


def test_every_padded_crop_is_equally_likely():
    shifts = sample(View(crop="pad"))[:, [columns.VERTICAL + columns.SHIFT, columns.HORIZONTAL + columns.SHIFT]]
    counts = collections.Counter(map(tuple, shifts.tolist()))
    assert set(counts) == set(itertools.product(range(-4, 5), repeat=2))
    assert stats.chisquare(list(counts.values())).pvalue > UNLIKELY


def test_jitter_follows_color_jitter():
    torch.manual_seed(0)
    jitter = transforms.ColorJitter(STRONG.brightness, STRONG.contrast, STRONG.saturation, STRONG.hue)
    ranges = jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue
    theirs = np.array([jitter.get_params(*ranges)[1:] for _ in range(3000)])
    table = sample(dataclasses.replace(STRONG, jitter=1.0))
    amounts = np.take_along_axis(table[:, columns.AMOUNT :], operations(table).argsort(axis=1), axis=1)
    for operation in range(4):
        assert_alike(amounts[:, operation], theirs[:, operation])

    orders = collections.Counter(map(tuple, operations(table).tolist()))
    assert set(orders) == set(itertools.permutations(range(4)))
    assert stats.chisquare(list(orders.values())).pvalue > UNLIKELY
    choices = np.column_stack([amounts, operations(table)[:, 0], table[:, BOX[2]], table[:, columns.BLUR_SIGMA]])
    assert np.abs(np.corrcoef(choices.T) - np.eye(7)).max() < 0.03


def test_jitter_skips_what_has_no_strength():
    table = sample(View(jitter=1.0, brightness=63 / 255), count=100)
    assert (table[:, columns.STEPS] == 1).all() and (table[:, columns.OPERATION] == columns.BRIGHTNESS).all()


def test_sigma_follows_gaussian_blur():
    torch.manual_seed(0)
    theirs = [transforms.GaussianBlur.get_params(0.3, 1.5) for _ in range(3000)]
    assert_alike(sample(View(blur=1.0, blur_sigma=(0.3, 1.5)))[:, columns.BLUR_SIGMA], theirs)


def test_steps_happen_independently_at_their_rates():
    table = sample(STRONG)
    steps = table[:, columns.STEPS]
    events = {
        "flip": table[:, columns.HORIZONTAL + columns.FLIP] == 1,
        "jitter": steps >= 4,
        "grayscale": steps % 4 == 1,
        "blur": table[:, columns.BLUR_RADIUS] > 0,
        "solarize": table[:, columns.SOLARIZE] == 1,
    }
    for first, second in itertools.combinations_with_replacement(events, 2):
        chance = math.prod(getattr(STRONG, name) for name in {first, second})
        assert stats.binomtest((events[first] & events[second]).sum(), len(table), chance).pvalue > UNLIKELY


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("crop", "random"),
        ("interpolation", "nearest"),
        ("center_fraction", 1.1),
        ("padding", -1),
        ("padding", 1.5),
        ("min_area", 0.0),
        ("flip", 1.5),
        ("solarize", math.nan),
        ("contrast", -0.1),
        ("brightness", math.inf),
        ("hue", 0.6),
        ("blur_sigma", (2.0, 0.1)),
        ("blur_sigma", (0.0, 1.0)),
        ("blur_window", 4),
        ("blur_window", -1),
    ],
)
def test_an_impossible_view_names_its_field(field, value):
    with pytest.raises(ValueError, match=f"^{field} must be"):
        View(**{field: value})


@pytest.mark.parametrize(("sizes", "size"), [([[8, 8], [8, 8]], 8), ([[8, 0]], 8), ([[8, 8]], 0)])
def test_impossible_sizes_are_refused(sizes, size):
    with pytest.raises(ValueError, match="sizes"):
        draw([View()], np.array(sizes), np.arange(1), (0,), size)
