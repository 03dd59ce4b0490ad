"""Videos through PyAV: a list of the frames that needs no decoding, and then each frame, upright, in one pass."""

from __future__ import annotations

import io
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any, NoReturn

import numpy as np

from augwise.data.catalog import Decoded, File, UnreadableError
from augwise.data.decode.planes import Pages, require_bounded, stored, stored_shape, upright, with_channel_axis
from augwise.errors import import_extra

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".m2ts", ".wmv")
# FFmpeg goes by a file's content, and some of its formats are lists of other files and addresses. These are not.
_ONE_FILE_ALONE = {"format_whitelist": "mov,avi,matroska,mpeg,mpegts,asf", "protocol_whitelist": "none"}
MOST_FRAMES = 1_000_000
_MOST_BYTES_BETWEEN_PACKETS = 1 << 27  # an uncompressed frame of 8K fits
# A file is cut short if it holds less than this share of the time that it declares.
_LEAST_OF_DURATION = 0.9
# From the signs of a display matrix to the EXIF orientation that does the same.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


def _av() -> Any:
    return import_extra("av", "video", "Reading videos")


class _Bounded:
    """A stream that ends where it has long given no packet. FFmpeg would search on for as long as there are bytes."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.since_packet = 0

    @property
    def ran_dry(self) -> bool:
        return self.since_packet > _MOST_BYTES_BETWEEN_PACKETS

    def read(self, count: int) -> bytes:
        content = b"" if self.ran_dry else self._stream.read(count)
        self.since_packet += len(content)
        return content

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()


def _refuse_other_file(url: str, flags: int, options: dict[str, str]) -> NoReturn:
    raise UnreadableError("it refers to other files")


@contextmanager
def _demuxed(file: File) -> Iterator[tuple[Any, Iterator[Any]]]:
    """The video's stream, and the packets of all the file's streams."""
    av = _av()

    def packets() -> Iterator[Any]:
        for packet in container.demux():
            if packet.size:
                source.since_packet = 0
                yield packet
        if source.ran_dry:
            raise UnreadableError("the video breaks off, and what follows is no video; copy it again")

    with file.open("rb") as stream:
        source = _Bounded(stream)
        try:
            container = av.open(source, container_options=_ONE_FILE_ALONE, io_open=_refuse_other_file)
        except av.FFmpegError:
            raise UnreadableError("not a whole video; copy it again, or convert it to MP4") from None
        with container:
            video = container.streams.best("video")
            if video is None or video.disposition & av.stream.Disposition.attached_pic:
                raise UnreadableError("it holds no video")
            if video.codec_context is None:
                raise UnreadableError("FFmpeg does not know its codec; convert it to MP4")
            yield video, packets()


@dataclass(frozen=True)
class _Index:
    """The frames, in the order in which they are shown."""

    shape: tuple[int, int]  # with square pixels, and before it is turned
    times: np.ndarray  # [frame]: seconds since the first
    stamps: np.ndarray | None  # [frame]: its presentation time stamp. Without them, frames can only be counted
    keys: np.ndarray  # the frames at which decoding can begin

    def key_before(self, frame: int) -> int:
        return int(self.keys[self.keys.searchsorted(frame, "right") - 1])


def _index_of(file: File) -> _Index:
    with _demuxed(file) as (video, packets):
        context, container = video.codec_context, video.container
        shape = (context.height, round(context.width * (video.sample_aspect_ratio or 1)))
        require_bounded(*shape)
        shown, keys = array("q"), array("q")
        stamped = not (container.format.name == "avi" and context.has_b_frames)  # AVI has the order of decoding alone
        end, broken = 0.0, False
        for packet in packets:
            stamp = packet.dts if packet.pts is None else packet.pts
            broken = packet.is_corrupt
            if stamp is not None:
                end = max(end, (stamp + (packet.duration or 0)) * float(packet.time_base))
            if packet.stream_index != video.index:
                continue
            stamped &= packet.pts is not None
            if packet.is_keyframe:
                keys.append(stamp or 0)
            if keys and not packet.is_discard:  # a phone trims a video by marking frames so
                shown.append(stamp or 0)
            if len(shown) > MOST_FRAMES or video.frames > MOST_FRAMES:
                raise UnreadableError(f"it has over {MOST_FRAMES:,} frames; cut it into shorter videos")
        declared = (container.duration or 0) / _av().time_base
        if broken or end < _LEAST_OF_DURATION * declared:
            raise UnreadableError(f"the video is cut short after {end:.1f} s; copy it again")
        if not shown or not min(shape):
            raise UnreadableError("it holds no frame")
        if not stamped:
            return _Index(shape, np.arange(len(shown)) / float(video.guessed_rate), None, np.zeros(1, np.int64))
        stamps = np.unique(shown)
        stamps = stamps[stamps >= keys[0]]  # any others need a key frame that was cut off
        starts = np.unique(stamps.searchsorted(keys))
        return _Index(shape, (stamps - stamps[0]) * float(video.time_base), stamps, starts)


class _Player:
    """Goes forward through a video. What lies before the last key frame ahead of a wanted one is not decoded."""

    def __init__(self, file: File, index: _Index) -> None:
        self._file = file
        self._index = index
        self._opened = ExitStack()
        self._frames: Iterator[tuple[int, Any]] | None = None
        self._wanted = 0
        self._latest: tuple[int, Any] = (-1, None)
        self._has_failed = False  # to decode a packet, so a frame that is missing was lost
        self._orientation: int | None = None
        self._scaler = _av().video.reformatter.VideoReformatter()

    def close(self) -> None:
        self._opened.close()

    def decode(self, number: int, size: int) -> Decoded:
        frame = self._frame(number)
        if self._orientation is None:
            self._orientation = _orientation_of(frame)
        height, width = stored_shape(self._index.shape, size)
        components = frame.format.components
        is_gray = len(components) == 1 and not frame.format.has_palette
        form = "rgb24" if not is_gray else "gray" if components[0].bits <= 8 else "gray16le"
        pixels = np.ascontiguousarray(
            self._scaler.reformat(frame, width, height, form, interpolation="AREA").to_ndarray()
        )
        return upright(stored(with_channel_axis(pixels), size, self._index.shape), self._orientation)

    def _frame(self, number: int) -> Any:
        if self._frames is None or number < self._wanted:
            self.close()
            self._frames = self._decoded(*self._opened.enter_context(_demuxed(self._file)))
            self._latest = (-1, None)
        self._wanted = number
        while self._latest[0] < number:
            self._latest = next(self._frames, (MOST_FRAMES, None))
        found, frame = self._latest
        if found != number or frame is None:
            raise UnreadableError("the frame is damaged")
        return frame

    def _decoded(self, video: Any, packets: Iterator[Any]) -> Iterator[tuple[int, Any]]:
        """Each frame's number, and the frame unless it is damaged. Damage spreads until the next key frame."""
        stamps = self._index.stamps
        is_sound, before = False, -1
        for count, frame in enumerate(self._shown(video, packets)):
            number = count if stamps is None else int(stamps.searchsorted(frame.pts, "right")) - 1
            follows = is_sound and (number == before + 1 or not self._has_failed)
            is_key = frame.key_frame or number == self._index.key_before(number)
            is_sound, before = (is_key or follows) and not frame.is_corrupt, number
            yield number, frame if is_sound else None

    def _shown(self, video: Any, packets: Iterator[Any]) -> Iterator[Any]:
        context, stamps = video.codec_context, self._index.stamps
        context.thread_type = "AUTO"
        invalid_data = _av().InvalidDataError
        reached = 0  # the last key frame among the packets so far
        skipping = False
        for packet in packets:
            if packet.stream_index != video.index:
                continue
            if stamps is not None and packet.is_keyframe:
                reached = int(stamps.searchsorted(packet.pts))
            if reached < self._index.key_before(self._wanted):
                skipping = True
                continue
            if skipping:
                context.flush_buffers()
                skipping = False
            try:
                yield from context.decode(packet)
            except invalid_data:  # the frame is named when it is asked for
                self._has_failed = True
        yield from context.decode(None)


def _orientation_of(frame: Any) -> int:
    """A phone stores its frames as the sensor lay, with a matrix that turns them."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    corner = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]
    return _ORIENTATIONS.get(tuple(np.rint(corner / np.abs(corner).max()).astype(int).tolist()), 1)


@contextmanager
def open_video(file: File) -> Iterator[Pages]:
    index = _index_of(file)
    player = _Player(file, index)
    try:
        yield Pages(len(index.times), index.shape, lambda page, size: player.decode(int(page or 0), size), index.times)
    finally:
        player.close()
