"""With the parameters fixed, each renderer's pixels are torchvision's."""

import dataclasses
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as F
from PIL import Image

from onward.kernels.augment import Pool, View, columns, draw, render

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
JITTER = {"jitter": 0.8, "brightness": 0.8, "contrast": 0.8, "saturation": 0.8, "hue": 0.5}
EVERYTHING = View(crop="resized", flip=0.5, grayscale=0.2, blur=0.5, solarize=0.3, **JITTER)
GEOMETRY = [
    View(),
    View(flip=1.0, center_fraction=0.875, interpolation="bicubic"),
    View(crop="pad", flip=0.5, center_fraction=0.8),
    View(crop="resized", flip=0.5),
    View(crop="resized", interpolation="bicubic"),
]
# name: views, source shapes, output size
CASES = {
    "geometry": (GEOMETRY, [(8, 8), (16, 16), (37, 91), (50, 21), (1, 3)], 16),
    "all padding": ([View(crop="pad", padding=9, **JITTER)], [(5, 5)] * 6, 4),
    "colour in one tile": ([View(crop="pad", grayscale=0.3, solarize=0.3, **JITTER)], [(32, 32)] * 12, 32),
    "colour in four tiles": ([View(**JITTER), View(solarize=1.0)], [(33, 40)] * 4, 33),
    "blur": ([View(blur=1.0), View(blur=0.5, blur_sigma=(3, 4), blur_window=5)], [(20, 20)] * 3, 20),
    "blur wider than the view": ([View(blur=1.0, blur_sigma=(1.5, 2.0))], [(8, 8)] * 2, 3),
    "one pixel": ([View(blur=1.0, **JITTER)], [(2, 3)] * 2, 1),
    "everything": (
        [EVERYTHING, dataclasses.replace(EVERYTHING, interpolation="bicubic")],
        [(60, 45), (30, 70)] * 2,
        47,
    ),
}
LARGE = ([EVERYTHING, GEOMETRY[1]], [(300, 400), (400, 267), (1500, 2100), (90, 3000)], 288)


def noise(shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(256, (*shape, 3), dtype=torch.uint8, generator=generator) for shape in shapes]


def pack(images):
    """A pool that holds the images back to front, at odd offsets, with white between them."""
    pieces, offsets = [], []
    for image in reversed(images):
        pieces.append(torch.full((7,), 255, dtype=torch.uint8))
        offsets.insert(0, sum(map(len, pieces)))
        pieces.append(image.flatten())
    sizes = torch.tensor([image.shape[:2] for image in images], dtype=torch.int32)
    return Pool(torch.cat(pieces), torch.tensor(offsets), sizes)


def batch(images, views, size):
    pool, rows = pack(images), torch.arange(len(images)).roll(1)
    return pool, rows, draw(views, pool.sizes[rows].numpy(), np.arange(len(rows)), (3,), size)


def on_cpu(pool, rows, table, views, size, dtype=torch.float32):
    return render(pool, rows, table, views, size=size, mean=MEAN, std=STD, dtype=dtype)


def on_cuda(pool, rows, table, views, size, dtype=torch.float32):
    return on_cpu(Pool(*(tensor.cuda() for tensor in pool)), rows.cuda(), table.cuda(), views, size, dtype).cpu()


def with_triton(pool, rows, table, views, size, dtype=torch.float32):
    from onward.kernels.augment import gpu

    out = torch.full((len(views) * len(rows), size, size, 3), torch.nan, dtype=dtype)
    affine = (*(1 / (255 * std) for std in STD), *(-mean / std for mean, std in zip(MEAN, STD, strict=True)))
    gpu.render_into(out, pool, rows, table, affine, views)
    return out.permute(0, 3, 1, 2)


def interpreted(*args):
    import triton
    from triton.runtime import interpreter

    if not triton.__version__.startswith("3.6."):
        return with_triton(*args)
    patch_tensor = interpreter._patch_lang_tensor

    def allow_loops(tensor, scope):
        """Triton 3.6 reads a loop's bound with int(one-element array), which NumPy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    with mock.patch.object(interpreter, "_patch_lang_tensor", allow_loops):
        return with_triton(*args)


@pytest.fixture(params=["numba", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def renderer(request):
    if request.param == "interpreter":
        interpret = request.getfixturevalue("interpret")
        return lambda *args: interpret(interpreted, *args)
    return on_cpu if request.param == "numba" else on_cuda


def gray_levels(normalised):
    return 255 * (normalised.float() * torch.tensor(STD).view(3, 1, 1) + torch.tensor(MEAN).view(3, 1, 1))


def reference(image, view, row, size):
    """torchvision's functions on a PIL image or a float tensor, given the random choices in a parameter row."""
    row, is_tensor = row.tolist(), torch.is_tensor(image)
    y, x = ([int(value) for value in row[axis : axis + 6]] for axis in (columns.VERTICAL, columns.HORIZONTAL))
    interpolation = F.InterpolationMode(view.interpolation)
    if view.crop == "resized":
        box = y[columns.START], x[columns.START], y[columns.EXTENT], x[columns.EXTENT]
        image = F.resized_crop(image, *box, [size, size], interpolation)
    else:
        image = F.center_crop(F.resize(image, round(size / view.center_fraction), interpolation), size)
    if is_tensor:
        image = image.clamp(0, 1)
    if view.crop == "pad":
        top, left = view.padding + y[columns.SHIFT], view.padding + x[columns.SHIFT]
        image = F.crop(F.pad(image, view.padding), top, left, size, size)
    if x[columns.FLIP]:
        image = F.hflip(image)
    for step in range(int(row[columns.STEPS])):
        adjust = (F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue)
        operation, amount = int(row[columns.OPERATION + step]), row[columns.AMOUNT + step]
        is_gray = operation == columns.SATURATION and amount == 0
        image = F.rgb_to_grayscale(image, 3) if is_gray else adjust[operation](image, amount)
    if row[columns.BLUR_SIGMA] and is_tensor:
        # NumPy reflects as often as needed, where torchvision refuses a window that is wider than the image.
        margin = view.blur_window // 2
        image = torch.from_numpy(np.pad(image.numpy(), [(0, 0), (margin, margin), (margin, margin)], "reflect"))
    if row[columns.BLUR_SIGMA]:
        image = F.center_crop(F.gaussian_blur(image, view.blur_window, row[columns.BLUR_SIGMA]), size)
    if row[columns.SOLARIZE]:
        image = F.solarize(image, 0.5 if is_tensor else 128)
    return 255 * image if is_tensor else F.pil_to_tensor(image).float()


def errors(renderer, images, views, size, prepare=lambda image: image.permute(2, 0, 1) / 255):
    """Distances from torchvision, in gray levels."""
    pool, rows, table = batch(images, views, size)
    expected = [
        reference(prepare(images[row]), view, table[sample, index], size)
        for index, view in enumerate(views)
        for sample, row in enumerate(rows)
    ]
    return (gray_levels(renderer(pool, rows, table, views, size)) - torch.stack(expected)).abs()


@pytest.mark.parametrize("case", CASES)
def test_pixels_match_torchvision(renderer, case):
    views, shapes, size = CASES[case]
    assert errors(renderer, noise(shapes), views, size).max() < 0.1


@pytest.mark.parametrize("renderer", ["numba", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_large_sources_and_views_match_torchvision(renderer):
    views, shapes, size = LARGE
    assert errors(renderer, noise(shapes), views, size).max() < 0.5  # float32 coordinates, on both sides


@pytest.mark.parametrize("seed", range(20))
def test_random_views_of_random_shapes_match_torchvision(seed):
    random = np.random.default_rng(seed)
    view = dataclasses.replace(
        EVERYTHING,
        crop=random.choice(["center", "pad", "resized"]),
        interpolation=random.choice(["bilinear", "bicubic"]),
        center_fraction=random.uniform(0.5, 1),
        padding=int(random.integers(8)),
        blur_window=2 * int(random.integers(12)) + 1,
    )
    images = noise(random.integers(1, 120, (8, 2)).tolist())
    assert errors(on_cpu, images, [view], int(random.integers(1, 50))).max() < 0.15


def test_photos_match_pillow_within_its_rounding(shared):
    paths = sorted(path for path in (shared / "data/photos/val").rglob("*") if path.is_file())[::8]
    images = [torch.from_numpy(np.array(Image.open(path).convert("RGB"))) for path in paths]
    strong = dataclasses.replace(EVERYTHING, brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1)

    def from_pillow(views):
        return errors(on_cpu, images, views, 224, lambda image: Image.fromarray(image.numpy()))

    assert from_pillow([View(center_fraction=0.875), View(crop="resized")]).max() < 1.05
    assert from_pillow([strong]).mean() < 1.5  # Pillow truncates to 8 bits after every step, and its hue has 8 bits


def test_a_view_at_the_source_size_is_the_image(renderer):
    images, views = noise([(24, 24)]), [View(), View(flip=1.0)]
    out = gray_levels(renderer(*batch(images, views, 24), views, 24)).permute(0, 2, 3, 1)
    torch.testing.assert_close(out, torch.stack([images[0], images[0].flip(1)]).float(), atol=5e-3, rtol=0)


@pytest.mark.parametrize("renderer", ["numba", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_the_rounded_float32_result(renderer, dtype):
    views, shapes, size = CASES["everything"]
    arguments = (*batch(noise(shapes), views, size), views, size)
    out = renderer(*arguments, dtype)
    assert out.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(out, renderer(*arguments).to(dtype))


def test_pixels_do_not_depend_on_the_batch(renderer):
    pool, rows, table = batch(noise([(40, 50)] * 3), [EVERYTHING], 34)
    whole = renderer(pool, rows, table, [EVERYTHING], 34)
    assert torch.equal(renderer(pool, rows[1:], table[1:], [EVERYTHING], 34), whole[1:])
    assert renderer(pool, rows[:0], table[:0], [EVERYTHING], 34).shape == (0, 3, 34, 34)


def test_pixels_do_not_depend_on_the_thread_count(monkeypatch):
    arguments = (*batch(noise([(20, 30)] * 7), [EVERYTHING], 16), [EVERYTHING], 16)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    alone = on_cpu(*arguments)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(on_cpu(*arguments), alone)


def render_far_into_a_pool(renderer, device="cpu"):
    """The same images from the start of a pool and from beyond 4 GiB. The pages between are never touched."""
    pool, rows, table = batch(noise([(9, 14)] * 2), [EVERYTHING], 8)
    pixels = torch.empty(2**32 + len(pool.pixels), dtype=torch.uint8, device=device)
    pixels[2**32 :] = pool.pixels
    far = Pool(pixels, pool.offsets + 2**32, pool.sizes)
    return [renderer(each, rows, table, [EVERYTHING], 8) for each in (pool, far)]


def test_offsets_beyond_32_bits_in_numba():
    assert torch.equal(*render_far_into_a_pool(on_cpu))


@pytest.mark.gpu
def test_offsets_beyond_32_bits_on_cuda():
    assert torch.equal(*render_far_into_a_pool(on_cuda, "cuda"))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_cuda_rendering_never_waits_and_can_be_captured():
    views, shapes, size = CASES["everything"]
    pool, rows, table = batch(noise(shapes), views, size)
    arguments = (Pool(*(tensor.cuda() for tensor in pool)), rows.cuda(), table.cuda(), views, size)
    torch.cuda.set_sync_debug_mode("error")
    try:
        eager = on_cpu(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = on_cpu(*arguments)
    graph.replay()
    assert torch.equal(captured, eager)


@pytest.mark.parametrize(("architecture", "dtype"), [(80, torch.float16), (90, torch.bfloat16)])
def test_kernels_compile_once_and_do_not_spill(compile_for, architecture, dtype):
    pool, rows, table = batch(noise([(8, 8)] * 16), [EVERYTHING], 224)
    binaries = compile_for(architecture, with_triton, pool, rows, table, [EVERYTHING], 224, dtype)
    assert [binary.name for binary in binaries] == ["resample_kernel", "contrast_kernel", "blur_kernel", "blur_kernel"]
    assert all(binary.spilled_bytes == 0 for binary in binaries)

    view = dataclasses.replace(EVERYTHING, blur=0.0)
    small = compile_for(architecture, with_triton, pool, rows[1:2], table[1:2], [view], 31, dtype)
    assert small == binaries[:1]  # one launch, of the same binary


@pytest.mark.parametrize("renderer", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_triton_reads_black_outside_the_pool(renderer):
    pool = pack([torch.full((8, 8, 3), 100, dtype=torch.uint8)])
    table = draw([View()], np.full((3, 2), 16), np.arange(3), (0,), 16)
    expected = torch.zeros(3, 3, 16, 16)
    expected[0, :, :8, :8] = 100
    out = renderer(pool, torch.tensor([0, 1, -1]), table, [View()], 16)
    torch.testing.assert_close(gray_levels(out), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a: {"rows": a["rows"] + 2}, IndexError, "rows"),
        (lambda a: {"rows": a["rows"] - 2}, IndexError, "rows"),
        (lambda a: {"rows": a["rows"].flip(0)}, ValueError, "drawn for other sizes"),
        (lambda a: {"rows": a["rows"].int()}, ValueError, "rows must be torch.int64"),
        (lambda a: {"rows": a["rows"].to("meta")}, ValueError, "rows must be .* on cpu"),
        (lambda a: {"views": [View(), View()]}, ValueError, "parameters must be"),
        (lambda a: {"pool": a["pool"]._replace(pixels=a["pool"].pixels[:-1])}, ValueError, "past the end"),
        (lambda a: {"pool": a["pool"]._replace(sizes=a["pool"].sizes.long())}, ValueError, "pool.sizes"),
        (lambda a: {"pool": a["pool"]._replace(sizes=a["pool"].sizes.T)}, ValueError, "contiguous"),
        (lambda a: {"dtype": torch.uint8}, ValueError, "dtype"),
        (lambda a: {"size": 0}, ValueError, "size"),
        (lambda a: {"std": (1, 0, 1)}, ValueError, "std"),
    ],
)
def test_mistakes_are_named(change, error, message):
    pool, rows, table = batch(noise([(8, 8), (20, 30)]), [View()], 8)
    arguments = {"pool": pool, "rows": rows, "parameters": table, "views": [View()]}
    arguments |= {"size": 8, "mean": MEAN, "std": STD, "dtype": torch.float32}
    with pytest.raises(error, match=message):
        render(**arguments | change(arguments))


def test_meta_tensors_give_the_layout():
    pool, rows, table = batch(noise([(8, 8)] * 2), GEOMETRY, 16)
    out = on_cpu(Pool(*(t.to("meta") for t in pool)), rows.to("meta"), table.to("meta"), GEOMETRY, 16, torch.bfloat16)
    assert (out.shape, out.dtype, out.is_meta) == ((10, 3, 16, 16), torch.bfloat16, True)
    assert out.is_contiguous(memory_format=torch.channels_last)


def test_the_package_imports_without_triton():
    code = "import sys; sys.modules['triton'] = None; from onward.kernels.augment import draw, render"
    subprocess.run([sys.executable, "-c", code], check=True)
