"""Volumes, videos and other files of several pages, read as one image for each page."""

import csv
import gzip
import os
import sys
import zipfile
from fractions import Fraction

import av
import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, SecondaryCaptureImageStorage, generate_uid
from support import new_encoder, noise_images, read, refusal, save_image

import augwise
from augwise.data.decode import video
from augwise.errors import InputError
from augwise.sources import open_catalog


def numbered(number, height=48, width=64):
    """Its eight stripes are the bits of its number, which survive any compression."""
    bits = (number >> np.arange(8)) & 1
    return np.broadcast_to((40 + 170 * bits).repeat(width // 8)[:, None], (height, width, 3)).astype(np.uint8)


def number_in(pixels):
    return int(sum((stripe.mean() > 125) << bit for bit, stripe in enumerate(np.array_split(pixels, 8, axis=1))))


def write_video(path, frames, codec="libx264", stamps=None, prepare=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, 25, {"g": "12", "sc_threshold": "1000000000" if "mpeg" in codec else "0"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        if "mpeg" in codec:
            stream.codec_context.max_b_frames = 2
        if prepare:
            prepare(stream)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame.pts, frame.time_base = stamps[number] if stamps else number, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_dicom(path, pixels, **fields):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.SOPClassUID = SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels, "MONOCHROME2", 8)
    dataset.update(fields)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)


COUNTING = [numbered(number) for number in range(60)]


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "libx264"), ("a.avi", "mpeg4"), ("a.mts", "mpeg2video")],
)
def test_a_frame_is_the_same_in_whatever_order_it_is_asked_for(tmp_path, name, codec):
    catalog = open_catalog(write_video(tmp_path / name, COUNTING, codec), read="pages=all")
    assert catalog.ids == [f"{name}/page{number}" for number in range(60)]
    assert [part.time for part in catalog.parts] == pytest.approx(np.arange(60) / 25)
    order = [*range(60), 3, 47, 11, 12, 59, 58, 0, 22, 35, 35]
    assert [number_in(catalog.decode(number, 48).pixels) for number in order] == order


def test_frames_are_spread_evenly_and_keep_their_own_times(tmp_path):
    stamps = [number + 40 * (number >= 30) for number in range(60)]  # the camera paused
    images, _ = read(write_video(tmp_path / "a.mp4", COUNTING, stamps=stamps), read="frames=4")
    assert [number_in(images.original(index, 48)) for index in range(4)] == [7, 22, 37, 52]
    assert [part.time for part in images.parts] == pytest.approx([7 / 25, 22 / 25, 77 / 25, 92 / 25])
    assert len(open_catalog(tmp_path).ids) == 16
    assert len(open_catalog(tmp_path, read="frames=500").ids) == 60


def test_a_video_is_played_once(tmp_path, monkeypatch):
    write_video(tmp_path / "a.mp4", [numbered(number) for number in range(200)])
    played = []
    shown = video._Player._shown
    monkeypatch.setattr(video._Player, "_shown", lambda *given: (played.append(1) or each for each in shown(*given)))
    assert len(read(tmp_path, read="pages=all")[0]) == len(played) == 200


@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (180, False), (-90, False), (0, True)])
def test_a_phones_video_is_upright(tmp_path, degrees, mirrored):
    picture = np.kron(noise_images(1, 3, 4, 1)[0], np.ones((16, 16, 3), np.uint8))
    path = write_video(
        tmp_path / "a.mov", [picture] * 2, prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored)
    )
    expected = np.rot90(picture[:, ::-1] if mirrored else picture, degrees // 90)  # both turn anticlockwise
    assert np.abs(open_catalog(path).decode(0, 64).pixels - expected.astype(int)).mean() < 4


def test_a_title_in_an_old_encoding_does_no_harm(tmp_path):
    path = write_video(tmp_path / "a.avi", COUNTING, prepare=lambda stream: stream.metadata.update(title="cafe noir"))
    assert b"cafe noir" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"cafe noir", "café noir".encode("latin-1")))
    assert len(open_catalog(path, read="pages=all").ids) == 60


def test_damaged_videos_are_named_and_the_others_read(tmp_path):
    noise = list(noise_images(50, 48, 64))
    for name, options in (("plain.mp4", {}), ("fast.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})):
        content = write_video(tmp_path / name, noise, **options).read_bytes()
        (tmp_path / name).write_bytes(content[: len(content) // 2])
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.mp4").write_text("no video")
    assert "No video in" in refusal("inspect", tmp_path)
    write_video(tmp_path / "whole.mp4", noise)
    images, _ = read(tmp_path)
    assert len(images) == 16 and len(images.skipped) == 6
    assert all("cut short" in file.reason for file in images.skipped if file.path in ("fast.mp4", "a.mkv", "a.avi"))
    assert "--strict" in refusal("inspect", tmp_path, "--strict")


def test_frames_that_build_on_a_lost_key_frame_are_skipped_and_the_others_are_right(tmp_path):
    path = write_video(tmp_path / "a.mp4", COUNTING)
    with av.open(path) as container:
        start, length = [(each.pos, each.size) for each in container.demux() if each.is_keyframe][2]
    content = path.read_bytes()
    path.write_bytes(content[:start] + bytes(length) + content[start + length :])
    images, _ = read(path, read="pages=all")
    numbers = [part.page for part in images.parts]
    assert set(range(60)) - set(numbers) >= set(range(24, 36)) and {0, 20, 40, 59} <= set(numbers)
    assert [number_in(images.batch(np.array([index])).image(0)) for index in range(len(images))] == numbers


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs pipes")
def test_an_endless_file_is_refused(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "camera.mp4")
    monkeypatch.setattr(video, "_MOST_BYTES_BETWEEN_PACKETS", 1 << 20)
    os.truncate(write_video(tmp_path / "padded.mpg", COUNTING, "mpeg2video"), 1 << 28)
    message = refusal("inspect", tmp_path)
    assert "never end" in message and "what follows is no video" in message


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile real.mts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:2.4,\n{folder}/real.mts\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_named_as_a_video_opens_no_other_file(tmp_path, monkeypatch, text):
    write_video(tmp_path / "real.mts", COUNTING)
    (tmp_path / "list.mp4").write_text(text.format(folder=tmp_path))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="not a whole video"):
        open_catalog(tmp_path / "list.mp4")


def test_videos_need_their_extra_and_are_asked_for_beside_pictures(tmp_path, monkeypatch):
    write_video(tmp_path / "a.mp4", COUNTING)
    write_video(tmp_path / "b.mp4", COUNTING)
    save_image(tmp_path / "still.png")
    images, notices = read(tmp_path)
    assert images.ids == ["still.png"] and "--read frames=N" in notices
    assert open_catalog(tmp_path, read="frames=1").ids == ["a.mp4/page30", "b.mp4/page30", "still.png"]
    monkeypatch.setitem(sys.modules, "av", None)
    assert "augwise[video]" in refusal("inspect", tmp_path, "--read", "frames=2")


def test_every_kind_of_stack_gives_its_pages_also_from_an_archive(tmp_path):
    folder = tmp_path / "stacks"
    folder.mkdir()
    pages = noise_images(5, 12, 10, 1)[..., 0]
    tifffile.imwrite(folder / "a.tif", pages, photometric="minisblack")
    for name in ("b.gif", "c.png"):
        first, *others = map(Image.fromarray, pages)
        first.save(folder / name, save_all=True, append_images=others)
    write_dicom(folder / "d.dcm", pages, FrameTime=40)
    nibabel.save(nibabel.Nifti1Image(pages.T, np.diag([-1, -1, 3, 1])), folder / "e.nii.gz")
    assert open_catalog(folder).ids == ["a.tif", "b.gif", "c.png", "d.dcm"]
    with zipfile.ZipFile(tmp_path / "stacks.zip", "w") as archive:
        for file in folder.iterdir():
            archive.write(file, file.name)
    for data in (folder, tmp_path / "stacks.zip"):
        catalog = open_catalog(data, read="pages=all")
        assert catalog.groups == [name for name in sorted(file.name for file in folder.iterdir()) for _ in pages]
        for index in range(25):
            np.testing.assert_array_equal(catalog.decode(index, 64).pixels[..., 0], pages[index % 5])
        assert catalog.parts[17].time == pytest.approx(0.08)


def write_volumes(folder, count=12):
    """Every second one is bright. Each starts with a blank slice, as scans do."""
    folder.mkdir(exist_ok=True)
    for number in range(count):
        volume = noise_images(16, 16, 6, 1, seed=number)[..., 0].astype(np.int16) + 300 * (number % 2)
        volume[..., 0] = 0
        nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), folder / f"scan{number}.nii.gz")
    return folder


def test_a_table_labels_whole_files_whose_pages_stay_together(tmp_path):
    folder = write_volumes(tmp_path / "scans")
    rows = [f"scan{number},{'ab'[number % 2]},{f'P{number // 2}' if number < 4 else ''}" for number in range(12)]
    (tmp_path / "labels.csv").write_text("\n".join(["name,label,patient", *rows, "scan4.nii.gz/page2,b,"]))
    images, _ = read(folder, labels=tmp_path / "labels.csv", read="pages=all")
    files = np.array([path.partition("/")[0] for path in images.ids])
    assert images.groups.name(0) == "P0" and len(images.groups.classes) == 10
    assert [images.target.name(index) for index in np.flatnonzero(files == "scan4.nii.gz")] == list("aabaaa")
    assert "test" in images.splits and len(set(images.group_ids)) == 10
    for file in set(files):
        assert len(set(images.splits[files == file])) == len(set(images.group_ids[files == file])) == 1


def test_a_copied_volume_joins_its_original_and_a_damaged_one_is_named(tmp_path):
    write_volumes(tmp_path, 3)
    content = gzip.decompress((tmp_path / "scan0.nii.gz").read_bytes())
    (tmp_path / "copy.nii").write_bytes(content)
    (tmp_path / "half.nii").write_bytes(content[: len(content) // 2])
    images, _ = read(tmp_path, read="pages=all")
    assert len(images.groups.classes) == 4 and len(set(images.group_ids)) == 3
    assert {file.path.partition("/")[0] for file in images.skipped} == {"half.nii"}


def test_dicom_slices_are_grouped_by_their_series(tmp_path):
    for name in ("first", "second"):
        series = generate_uid()
        for number, pixels in enumerate(noise_images(3, 8, 8, 1, seed=len(name))):
            write_dicom(tmp_path / name / f"{number}.dcm", pixels[..., 0], SeriesInstanceUID=series, PatientID="anon")
    assert open_catalog(tmp_path, "none").groups is None
    assert open_catalog(tmp_path, "none", read="pages=all").groups == ["first"] * 3 + ["second"] * 3


@pytest.mark.slow
def test_a_classifier_takes_later_videos_apart_as_it_was_fitted_and_its_answers_are_labels(tmp_path):
    for number in range(6):
        frames = noise_images(10, 16, 16, seed=number) // 2 + 100 * (number % 2)
        write_video(tmp_path / "clips" / "ab"[number % 2] / f"{number}.mp4", list(frames))
    encoder = new_encoder()
    options = {"robust": "none", "quiet": True}
    fitted = augwise.predict(encoder, tmp_path / "clips", tmp_path / "first.csv", read="frames=5", **options)
    augwise.predict(encoder, tmp_path / "clips/a/0.mp4", tmp_path / "later.csv", fit=fitted.classifier, quiet=True)
    with (tmp_path / "later.csv").open() as file:
        rows = [(row["path"], row["time"], row["file"]) for row in csv.DictReader(file)]
    assert rows == [(f"0.mp4/page{number}", f"{number / 25:.3f}", "0.mp4") for number in (1, 3, 5, 7, 9)]
    again = open_catalog(tmp_path / "clips", tmp_path / "first.csv", read="frames=5")
    assert list(again.columns) == ["label"] and again.group_name == "file"


def test_a_volume_in_other_units_that_darkens_the_rest_is_named(tmp_path):
    def told(read):
        notices = augwise.inspect(folder, read=read, quiet=True).notices
        return [notice for notice in notices if "nearly black" in notice]

    folder = write_volumes(tmp_path / "scans", 6)
    assert not told("pages=all")
    volume = noise_images(16, 16, 6, 1)[..., 0].astype(np.float32) * 1000
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), folder / "other.nii.gz")
    nibabel.save(nibabel.Nifti1Image(noise_images(16, 16, 6, 1)[..., 0], np.eye(4)), folder / "eight_bits.nii.gz")
    (notice,) = told("pages=all")
    assert "6 of the files" in notice and "values: other.nii.gz. If" in notice
    assert not told(["pages=all", "range=0:600"])
