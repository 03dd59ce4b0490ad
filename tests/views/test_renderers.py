"""For one plan, both renderers must give what torchvision's functional ops give."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import map_coordinates
from support import DEVICES, noise_images
from torch.overrides import TorchFunctionMode
from torchvision.transforms.v2 import functional as tv

from augwise import Policy
from augwise.data.pixels import PixelRange, Pixels
from augwise.views.draw import Draw
from augwise.views.plan import Plan
from augwise.views.render import render as render_on_cpu
from augwise.views.renderers.numba import render_numba
from augwise.views.renderers.torch import render_torch

# On values from 0 to 1: a fortieth of one 8-bit level.
TOLERANCE = 1e-4

EVERYTHING = "crop+flip+vflip+rotate+tilt+zoom+texture+stain+jitter(strength=1)+gain+gray+dropout+blur+noise"
RENDERERS = {
    "fused": lambda pixels, plan, size: torch.from_numpy(render_numba(pixels, plan, size)),
    "batched": lambda pixels, plan, size: render_torch(pixels, plan, size, torch.device("cpu")),
}
renderers = pytest.mark.parametrize("render", RENDERERS.values(), ids=RENDERERS)


def mixed_pixels(channels=3, dtype=np.uint8, shapes=((40, 40), (97, 61), (13, 150), (9, 7))):
    return Pixels.from_images([noise_images(1, *shape, channels, dtype, seed=shape)[0] for shape in shapes])


def sample(policy, pixels, views=6, seed=0):
    return Policy.parse(policy).sample(Draw(seed, 0, pixels.shapes), views)


def torchvision_view(image, rows, size):
    box = rows["crop"]
    view = tv.resized_crop(image, *(int(box[key]) for key in ("top", "left", "height", "width")), [size, size])
    on = {name: row for name, row in rows.items() if row["on"]}
    view = tv.hflip(view) if "flip" in on else view
    view = tv.vflip(view) if "vflip" in on else view
    view = torch.rot90(view, int(on["rotate"]["turns"]), (1, 2)) if "rotate" in on else view
    adjustments = (tv.adjust_brightness, tv.adjust_contrast, tv.adjust_saturation, tv.adjust_hue)
    for kind in on["jitter"]["order"] if "jitter" in on else ():
        view = adjustments[kind](view, float(on["jitter"]["factors"][kind]))
    view = (view * torch.tensor(on["gain"]["factors"][: len(view), None, None])).clamp(max=1) if "gain" in on else view
    view = tv.adjust_gamma(view, float(on["gamma"]["power"])) if "gamma" in on else view
    view = tv.rgb_to_grayscale(view, len(view)) if "gray" in on else view
    view = tv.solarize(view, float(on["solarize"]["threshold"])) if "solarize" in on else view
    if "blur" in on:
        view = tv.gaussian_blur(view, [2 * max(1, size // 20) + 1] * 2, [float(on["blur"]["sigma"])] * 2)
    return view


def torchvision_views(pixels, plan, size):
    low, high = np.array([pixels.range.low, pixels.range.high])
    views = []
    for i, j in np.ndindex(plan.shape):
        image = torch.from_numpy(((pixels.image(i) - low) / (high - low)).clip(0, 1)).float().permute(2, 0, 1)
        views.append(torchvision_view(image, {name: column[i, j] for name, column in plan.columns.items()}, size))
    return torch.stack(views).unflatten(0, plan.shape)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=TOLERANCE, rtol=0)


@renderers
@pytest.mark.parametrize("size", [8, 32, 45])
@pytest.mark.parametrize(
    "policy",
    [
        *("none", "crop", "crop(p=0.5)", "flip", "vflip", "rotate", "flip+vflip+rotate", "gray(p=1)", "blur(p=1)"),
        *("jitter(p=1)", "jitter(strength=2.5,p=1)", "standard", "simclr", "satellite", "gain+gamma"),
    ],
)
def test_ops_match_torchvision(render, policy, size):
    pixels = mixed_pixels()
    plan = sample(policy, pixels)
    assert_close(render(pixels, plan, size), torchvision_views(pixels, plan, size))


@renderers
def test_solarize_matches_torchvision(render):
    # Not resized: beside a threshold, the least rounding difference would become a large one.
    pixels = Pixels.from_array(noise_images(4, 16, 16))
    plan = sample("solarize(threshold=0.3,p=0.7)", pixels)
    assert_close(render(pixels, plan, 16), torchvision_views(pixels, plan, 16))


@renderers
def test_gamma_may_differ_between_the_channels(render):
    pixels = Pixels.from_array(noise_images(20, 8, 8, 5))
    plan = sample("gamma(strength=0,per_channel=0.3,p=1)", pixels)
    powers = torch.tensor(plan.columns["gamma"]["channel_powers"][..., :5])
    assert 1 / 1.3 <= powers.min() < 0.8 and 1.25 < powers.max() <= 1.3 and powers.std(dim=2).min() > 0.01
    assert_close(render(pixels, plan, 8), render(pixels, sample("none", pixels), 8) ** powers[..., None, None])


@pytest.mark.parametrize("render", [render_on_cpu, RENDERERS["batched"]])
@pytest.mark.parametrize(("channels", "size", "quality"), [(3, 48, 20), (3, 37, 60), (1, 30, 10), (1, 32, 75)])
def test_jpeg_is_near_to_what_pillow_saves(render, channels, size, quality):
    coarse = Image.fromarray(noise_images(1, 12, 12, channels)[0].squeeze())
    image, saved = coarse.resize((size, size), Image.Resampling.BICUBIC), io.BytesIO()
    image.save(saved, "JPEG", quality=quality)
    original, expected = (np.atleast_3d(each) for each in (image, Image.open(saved)))
    pixels = Pixels.from_array(original[None])
    plan = sample(f"jpeg(min_quality={quality},quality={quality},p=1)", pixels, views=1)
    found = 255 * render(pixels, plan, size)[0, 0].permute(1, 2, 0).numpy()
    # libjpeg rounds to whole levels at each step, which tips a few coefficients the other way.
    assert np.abs(found - expected).mean() < 0.25 * np.abs(original.astype(float) - expected).mean()


@renderers
def test_imagenet_sized_views_match_torchvision(render):
    pixels = mixed_pixels(shapes=((256, 341), (700, 500)))
    plan = sample("standard+blur(p=1)", pixels, views=3)
    assert_close(render(pixels, plan, 224), torchvision_views(pixels, plan, 224))


@renderers
def test_shrinking_is_antialiased(render):
    stripes = np.zeros((1, 96, 96, 1), np.uint8)
    stripes[:, :, ::3] = 255
    pixels = Pixels.from_array(stripes)
    inner = render(pixels, Plan.clean(pixels.shapes), 32)[..., 1:-1]
    assert_close(inner, torch.full_like(inner, 1 / 3))


@renderers
@pytest.mark.parametrize("channels", [1, 2, 5, 16])
def test_deep_pixels_are_mapped_through_each_channels_range(render, channels):
    raw = mixed_pixels(channels, np.uint16)
    span = PixelRange(tuple(500.0 * c for c in range(channels)), tuple(60000.0 - 900 * c for c in range(channels)))
    pixels = Pixels(raw.buffer, raw.offsets, raw.shapes, channels, span)
    plan = sample("crop+flip+rotate+blur" + "+jitter" * (channels == 1), pixels)
    assert_close(render(pixels, plan, 20), torchvision_views(pixels, plan, 20))


@renderers
def test_gray_of_many_bands_is_their_mean(render):
    pixels = Pixels.from_array(noise_images(2, 16, 16, 7))
    clean = render(pixels, sample("none", pixels), 16)
    assert_close(render(pixels, sample("gray(p=1)", pixels), 16), clean.mean(2, keepdim=True).expand_as(clean))


@renderers
def test_noise_is_centred_and_has_the_planned_deviation(render):
    pixels = Pixels.from_array(np.full((4, 64, 64, 3), 128, np.uint8))
    plan = sample("noise(p=1)", pixels)
    added = (render(pixels, plan, 64) - 128 / 255).flatten(2)
    np.testing.assert_allclose(added.std(dim=2), plan.columns["noise"]["std"], rtol=0.04)
    assert added.mean(dim=2).abs().max() < 0.004


@renderers
def test_zoom_matches_scipy_also_where_it_mirrors_the_edge(render):
    pixels = Pixels.from_array(noise_images(3, 21, 21))
    plan = sample("zoom(scale=0.15,max_scale=2,shift=0.5)", pixels)
    clean, zoomed = render(pixels, sample("none", pixels), 21), render(pixels, plan, 21)
    rows = plan.columns["zoom"]
    assert rows["side"].min() < 1 < rows["side"].max()
    for at in np.ndindex(plan.shape):
        middles = [10 + 20 * rows[name][at] for name in ("down", "across")]
        places = np.meshgrid(*(middle + rows["side"][at] * np.arange(-10, 11) for middle in middles), indexing="ij")
        expected = [map_coordinates(plane, places, order=1, mode="mirror") for plane in clean[at].numpy()]
        np.testing.assert_allclose(zoomed[at], expected, atol=1e-4)


def test_a_zoom_in_shows_the_detail_of_the_file():
    images = noise_images(2, 64, 64)
    views = Policy.parse("zoom(scale=0.0625,max_scale=0.0625,shift=0)").views(images, 1, 16)
    assert_close(views[:, 0], torch.from_numpy(images[:, 24:40, 24:40]).permute(0, 3, 1, 2) / 255)


@renderers
def test_tilt_matches_torchvision_within_the_disc_that_needs_no_filling(render):
    pixels = Pixels.from_array(noise_images(3, 21, 21))
    plan, offsets = sample("tilt(p=1)", pixels), torch.arange(21) - 10
    clean, tilted = render(pixels, sample("none", pixels), 21), render(pixels, plan, 21)
    disc = offsets[:, None] ** 2 + offsets**2 < 100
    for at in np.ndindex(plan.shape):
        degrees = float(np.degrees(plan.columns["tilt"]["radians"][at]))
        assert_close(tilted[at][:, disc], tv.rotate(clean[at], degrees, tv.InterpolationMode.BILINEAR)[:, disc])


@renderers
def test_stain_changes_the_amount_of_each_stain_by_beer_and_lamberts_law(render):
    stains = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
    amounts = np.random.default_rng(0).uniform(0.2, 1, (2, 8, 8, 3))
    pixels = Pixels.from_array(np.rint(65535 * np.exp(-amounts @ stains)).astype(np.uint16))
    plan = sample("stain(p=1)", pixels)
    rows = plan.columns["stain"][..., None, None]
    expected = np.exp(-(amounts[:, None] * rows["scales"] + rows["shifts"]) @ stains)
    assert_close(render(pixels, plan, 8), torch.tensor(expected).float().movedim(-1, 2))


@renderers
def test_dropout_blanks_channels_at_its_rate_and_never_all(render):
    pixels = Pixels.from_array(np.full((100, 4, 4, 13), 255, np.uint8))
    some, most = (render(pixels, sample(f"dropout(rate={rate},p=1)", pixels), 4) for rate in (0.3, 1))
    assert some.mean().item() == pytest.approx(0.7, abs=0.02)
    assert_close(most.mean(dim=(3, 4)).sum(dim=2), torch.ones(100, 6))


@given(
    shapes=st.lists(st.tuples(st.integers(1, 70), st.integers(1, 70)), min_size=1, max_size=3),
    channels=st.integers(1, 16),
    dtype=st.sampled_from([np.uint8, np.uint16]),
    size=st.integers(2, 50),
    seed=st.integers(0, 1000),
)
def test_the_renderers_agree_on_any_images(shapes, channels, dtype, size, seed):
    pixels = mixed_pixels(channels, dtype, shapes)
    plan = sample(EVERYTHING, pixels, 3, seed)
    fused, batched = (render(pixels, plan, size) for render in RENDERERS.values())
    assert_close(fused, batched)
    assert min(fused.min(), batched.min()) >= 0 and max(fused.max(), batched.max()) <= 1


@pytest.mark.parametrize("device", DEVICES)
def test_each_device_agrees_with_the_fused_renderer(device):
    pixels = mixed_pixels(dtype=np.uint16).select(np.array([2, 0, 2]))
    plan = sample(EVERYTHING, pixels)
    found = render_torch(pixels, plan, 32, torch.device(device)).cpu()
    # A GPU may multiply in TF32.
    torch.testing.assert_close(found, RENDERERS["fused"](pixels, plan, 32), atol=4e-3, rtol=0)


def test_threads_do_not_change_the_views():
    pixels = mixed_pixels()
    plan = sample(EVERYTHING, pixels)
    np.testing.assert_array_equal(render_numba(pixels, plan, 21, threads=5), render_numba(pixels, plan, 21))


def test_the_batched_renderer_neither_waits_on_the_device_nor_loops_over_images():
    class Counter(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.calls += 1
            return function(*args, **(kwargs or {}))

    def calls(images):
        pixels = Pixels.from_array(noise_images(images))
        plan = sample(EVERYTHING + "+solarize+jpeg", pixels, views=2)
        # A meta tensor has no values, so reading one back raises.
        with Counter() as counter:
            assert render_torch(pixels, plan, 16, torch.device("meta")).shape == (images, 2, 3, 16, 16)
        return counter.calls

    calls(64)  # fills caches
    assert calls(64) == calls(512)
