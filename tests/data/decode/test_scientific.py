"""GeoTIFF, stacks, colour spaces, DICOM and arrays."""

import sys

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image, ImageCms
from support import noise_images, read, refusal

from augwise.data.choices import ReadChoices
from augwise.data.decode import decode_file

GEO = [(33550, "d", 3, (10.0, 10.0, 0.0))]
COLOUR = (204, 51, 102)


def decoded(path, size=99, **choices):
    return decode_file(path, size, ReadChoices(**choices)).pixels


@pytest.mark.parametrize(
    ("dtype", "fill", "tag"),
    [
        ("i2", -9999, "-9999"),
        ("u2", 65535, "65535"),
        ("u2", 0, "0"),
        ("f4", -3.4028235e38, "-3.40282e+38"),
        ("f4", np.nan, "nan"),
        ("f4", -9999, None),
    ],
)
@pytest.mark.parametrize("size", [24, 12])
def test_no_data_stays_out_of_the_range_and_is_black(tmp_path, dtype, fill, tag, size):
    scene = np.random.default_rng(0).integers(1000, 2000, (24, 24)).astype(dtype)
    scene[:8] = fill
    tifffile.imwrite(tmp_path / "a.tif", scene, extratags=[(42113, "s", 0, tag)] if tag else [])
    images, notices = read(tmp_path, size)
    assert 1000 <= images.value_range.low[0] < images.value_range.high[0] <= 2000 and "no-data" in notices
    image = images.batch([0]).image(0)
    assert not image[: size // 3].any() and image[size // 3 :].astype(bool).mean() > 0.98


def test_near_infrared_is_a_band_and_an_outline_is_transparency(tmp_path):
    scene = noise_images(1, 8, 8, 4)[0]
    tifffile.imwrite(path := tmp_path / "a.tif", scene, extratags=GEO, metadata=None)
    np.testing.assert_array_equal(decoded(path), scene)
    assert "alpha=transparency" in read(tmp_path)[1] and read(tmp_path, read="alpha=transparency")[0].channels == 3
    scene[..., 3] = 255 * (np.arange(8) > 3)
    tifffile.imwrite(path, scene, extratags=GEO)
    np.testing.assert_array_equal(decoded(path), np.where(scene[..., 3:], scene[..., :3], 255))
    np.testing.assert_array_equal(decoded(path, alpha="band"), scene)


@pytest.mark.parametrize("bands", [2, 5, 13])
@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize(("name", "save"), [("a.tif", tifffile.imwrite), ("a.npy", np.save), ("a.npz", np.savez)])
def test_an_array_of_bands_keeps_them(tmp_path, bands, axis, name, save):
    scene = noise_images(1, 20, 24, bands, np.uint16)[0]
    save(tmp_path / name, np.moveaxis(scene, 2, axis))
    np.testing.assert_array_equal(decoded(tmp_path / name), scene)


def test_a_folder_of_arrays_is_a_folder_of_images(tmp_path):
    for name, array in {"a/0.npy": np.zeros((4, 4)), "b/0.npy": np.ones((4, 4)), "b/1.npy": np.array([{}])}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, array)
    images, _ = read(tmp_path)
    assert images.target.classes == ("a", "b") and [file.path for file in images.skipped] == ["b/1.npy"]


@pytest.mark.parametrize(
    ("photometric", "values", "options"),
    [
        ("ycbcr", np.uint8([103, 128, 200]), {"subsampling": (1, 1)}),
        ("ycbcr", np.uint8([103, 128, 200]), {"subsampling": (1, 1), "compression": "lzw"}),
        ("rgb", np.uint8(COLOUR), {"compression": "jpeg"}),
        ("cielab", np.uint8([123, 62, 8]), {}),
        ("cielab", np.uint16([123, 62, 8]) << 8, {}),
        ("icclab", np.uint8([123, 190, 136]), {}),
    ],
)
def test_each_colour_space_gives_its_colour(tmp_path, photometric, values, options):
    tifffile.imwrite(tmp_path / "a.tif", np.tile(values, (16, 16, 1)), photometric=photometric, **options)
    np.testing.assert_allclose(decoded(tmp_path / "a.tif")[8, 8], COLOUR, atol=5)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_an_icc_profile_is_applied_unless_it_is_srgb_or_damaged(tmp_path, suffix):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    for profile, expected in ((srgb, COLOUR), (bytes(9), COLOUR), (swapped, COLOUR[::-1])):
        Image.new("RGB", (4, 4), COLOUR).save(path := tmp_path / f"a.{suffix}", icc_profile=profile)
        np.testing.assert_allclose(decoded(path)[0, 0], expected, atol=int(profile == swapped))
    assert tuple(decoded(path, icc="ignore")[0, 0]) == COLOUR


@pytest.mark.parametrize("order", [(1, 2, 4), (4, 1)])
def test_overviews_are_no_pages(tmp_path, order):
    scene = noise_images(1, 32, 32)[0]
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for step in order:
            tiff.write(scene[::step, ::step], subfiletype=int(step > 1), metadata=None)
    images, notices = read(tmp_path)
    np.testing.assert_array_equal(images.batch([0]).image(0), scene)
    assert not notices


@pytest.mark.parametrize("axes", ["ZYX", "ZCYX"])
def test_a_stack_gives_the_plane_that_is_asked_for_and_never_a_blank_one(tmp_path, axes):
    stack = noise_images(5, 8, 9, len(axes) - 2)
    stack[0] = 3
    saved = np.moveaxis(stack, 3, 1).squeeze()
    tifffile.imwrite(path := tmp_path / "a.tif", saved, imagej=True, metadata={"axes": axes})
    for pages, expected in {
        "first": stack[0],
        "middle": stack[2],
        "max": stack.max(0),
        "channels": np.dstack(stack),
    }.items():
        np.testing.assert_array_equal(decoded(path, pages=pages), expected)
    assert any(np.array_equal(decoded(path), plane) for plane in stack[1:]) and "pages=" in read(tmp_path)[1]


def write_dicom(path, pixels, photometric="MONOCHROME2", **attributes):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels, photometric, 8 if pixels.itemsize == 1 else 12)
    dataset.update(attributes)
    path.parent.mkdir(exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def test_dicom_is_rescaled_and_bright_where_it_is_dense(tmp_path):
    scan, path = noise_images(1, 8, 8, 1, np.uint16)[0] >> 4, tmp_path / "a.dcm"
    rescaled = {"RescaleSlope": 2, "RescaleIntercept": -1024}
    np.testing.assert_array_equal(decoded(write_dicom(path, 4095 - scan[..., 0], "MONOCHROME1")), scan)
    np.testing.assert_array_equal(decoded(write_dicom(path, scan[..., 0], **rescaled)), 2.0 * scan - 1024)
    padded = decoded(write_dicom(path, scan[..., 0], PixelPaddingValue=int(scan[0, 0, 0])))
    np.testing.assert_array_equal(np.isnan(padded), scan == scan[0, 0])
    film = noise_images(3, 8, 8)
    np.testing.assert_array_equal(decoded(write_dicom(path, film, "RGB"), pages="middle"), film[1])


def test_dicom_needs_no_suffix_and_names_its_patient(tmp_path, monkeypatch):
    for index, scan in enumerate(noise_images(12, 8, 8, 1)):
        write_dicom(tmp_path / "ab"[index // 6] / f"1.2.{index}", scan[..., 0], PatientID=f"p{index // 2}")
    images, notices = read(tmp_path)
    assert "'PatientID' is the group" in notices
    assert [images.groups.name(row) for row in range(12)] == [f"p{int(path.split('.')[2]) // 2}" for path in images.ids]
    monkeypatch.setitem(sys.modules, "pydicom", None)
    assert "augwise[dicom]" in refusal("inspect", tmp_path)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (pydicom.uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (pydicom.uid.JPEGLosslessSV1, lambda scan: imagecodecs.jpeg8_encode(scan, lossless=True, bitspersample=12)),
    ],
)
def test_lossless_jpeg_in_dicom_keeps_its_signed_values(tmp_path, syntax, encode):
    scan = np.random.default_rng(0).integers(-2048, 2048, (8, 8), np.int16)
    dataset = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", scan))
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.PixelData = pydicom.encaps.encapsulate([bytes(encode(scan.view(np.uint16) & 4095))])
    dataset.save_as(tmp_path / "a.dcm")
    np.testing.assert_array_equal(decoded(tmp_path / "a.dcm")[..., 0], scan)


def test_subsampled_ycbcr_gives_its_colour(tmp_path):
    blocks = np.tile(np.uint8([103, 103, 103, 103, 128, 200]), 128).reshape(16, 16, 3)
    tifffile.imwrite(tmp_path / "a.tif", blocks, photometric="ycbcr", subsampling=(1, 1))
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+b") as tiff:
        tiff.pages[0].tags["YCbCrSubSampling"].overwrite((2, 2))
    np.testing.assert_allclose(decoded(tmp_path / "a.tif"), np.tile(COLOUR, (16, 16, 1)), atol=2)


def test_slices_that_were_appended_are_a_stack(tmp_path):
    stack = noise_images(3, 8, 8, 1)
    for plane in stack:
        tifffile.imwrite(tmp_path / "a.tif", plane[..., 0], append=True)
    np.testing.assert_array_equal(decoded(tmp_path / "a.tif", pages="max"), stack.max(axis=0))


@pytest.mark.parametrize(
    ("syntax", "encode", "tolerance"),
    [
        (pydicom.uid.JPEGLSLossless, imagecodecs.jpegls_encode, 2),
        (pydicom.uid.JPEGLosslessSV1, lambda ybr: imagecodecs.jpeg8_encode(ybr, lossless=True), 2),
        (pydicom.uid.JPEGExtended12Bit, lambda ybr: imagecodecs.jpeg8_encode(ybr, colorspace="ycbcr", level=100), 4),
    ],
)
def test_ybr_in_compressed_dicom_becomes_rgb(tmp_path, syntax, encode, tolerance):
    ybr = np.tile(np.uint8([103, 128, 200]), (8, 8, 1))
    dataset = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", ybr, "YBR_FULL"))
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.PixelData = pydicom.encaps.encapsulate([bytes(encode(ybr))])
    dataset.save_as(tmp_path / "a.dcm")
    np.testing.assert_allclose(decoded(tmp_path / "a.dcm")[4, 4], COLOUR, atol=tolerance)


def test_monochrome1_is_inverted_after_the_modality_table(tmp_path):
    scan = np.arange(64, dtype=np.uint16).reshape(8, 8)
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [64, 0, 16])
    table.add_new("LUTData", "US", [value**2 for value in range(64)])
    path = write_dicom(tmp_path / "a.dcm", scan, "MONOCHROME1", ModalityLUTSequence=[table])
    np.testing.assert_array_equal(decoded(path)[..., 0], 65535 - scan**2)


def test_a_range_of_padding_an_empty_slope_and_a_slope_for_each_frame(tmp_path):
    scan = np.arange(64, dtype=np.uint16).reshape(8, 8)
    path = write_dicom(tmp_path / "a.dcm", scan, PixelPaddingValue=9, PixelPaddingRangeLimit=4)
    np.testing.assert_array_equal(np.isnan(decoded(path)[..., 0]), (scan >= 4) & (scan <= 9))
    np.testing.assert_array_equal(decoded(path, nodata="none")[..., 0], scan)
    write_dicom(path, scan, RescaleSlope="", RescaleIntercept=-10)
    np.testing.assert_array_equal(decoded(path)[..., 0], scan - 10.0)

    groups = [pydicom.Dataset() for _ in range(3)]
    for slope, group in enumerate(groups, 1):
        group.PixelValueTransformationSequence = [pydicom.Dataset()]
        group.PixelValueTransformationSequence[0].RescaleSlope = slope
    write_dicom(path, np.stack([scan] * 3), PerFrameFunctionalGroupsSequence=groups)
    np.testing.assert_array_equal(decoded(path, pages="middle")[..., 0], 2 * scan)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_an_internal_mask_marks_no_data(tmp_path, dtype):
    scene = noise_images(1, 16, 16, 3, dtype)[0] | 1
    valid = np.tri(16, dtype=bool)
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as tiff:
        tiff.write(scene, metadata=None)
        tiff.write(valid, subfiletype=4, photometric="mask", metadata=None)
        tiff.write(scene[::2, ::2], subfiletype=1, metadata=None)
        tiff.write(valid[::2, ::2], subfiletype=5, photometric="mask", metadata=None)
    np.testing.assert_array_equal(np.nan_to_num(decoded(path)), scene * valid[..., None])
    np.testing.assert_array_equal(decoded(path, nodata="none"), scene)
    assert "no-data" in read(tmp_path)[1]


def test_complex_values_give_their_amplitude(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.full((8, 8), -3 + 4j, np.complex64))
    np.testing.assert_allclose(decoded(tmp_path / "a.tif"), np.full((8, 8, 1), 5))


def write_nifti(path, volume, affine, slope=1, intercept=0):
    image = nibabel.Nifti1Image(volume, affine)
    image.header.set_slope_inter(slope, intercept)
    nibabel.save(image, path)
    return path


@pytest.mark.parametrize("codes", ["RAS", "LPS", "ASL", "IRP"])
def test_a_nifti_volume_is_upright_and_scaled_however_it_is_stored(tmp_path, codes):
    volume = noise_images(4, 6, 5, 1, np.uint16)[..., 0]  # towards the right, the front and the head
    turn = nibabel.orientations.ornt_transform(*map(nibabel.orientations.axcodes2ornt, ("RAS", codes)))
    turned = nibabel.Nifti1Image(volume, np.eye(4)).as_reoriented(turn)
    path = write_nifti(tmp_path / "a.nii.gz", np.asarray(turned.dataobj), turned.affine, 2, -1024)
    # The front is at the top, and the patient's right on the left.
    expected = [[2.0 * volume[3 - column, 5 - row, 2] - 1024 for column in range(4)] for row in range(6)]
    np.testing.assert_array_equal(decoded(path)[..., 0], expected)
    assert "middle slice" in read(tmp_path)[1]


def test_nifti_slices_lie_as_they_were_scanned_and_a_fourth_axis_is_channels(tmp_path, monkeypatch):
    volume = noise_images(3, 6, 5, 2, np.uint16)
    sagittal = write_nifti(tmp_path / "a.nii", volume, np.diag([5, 1, 1, 1]))
    np.testing.assert_array_equal(decoded(sagittal), volume[1, ::-1, ::-1].swapaxes(0, 1))
    assert decoded(write_nifti(tmp_path / "b.nii", volume[..., 0, 0], np.eye(4))).shape == (6, 3, 1)
    assert decoded(write_nifti(tmp_path / "c.nii", volume.repeat(10, axis=3), np.eye(4))).shape == (6, 3, 1)
    monkeypatch.setitem(sys.modules, "nibabel", None)
    assert "augwise[nifti]" in refusal("inspect", tmp_path)
