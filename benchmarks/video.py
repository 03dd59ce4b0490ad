"""The processor time and the memory of reading a video, beside PyAV alone. It pans over the photographs of a folder.

python benchmarks/video.py leaf-grades/train
"""

import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import av
import numpy as np
from common import hardware, interleaved, own_memory, show
from PIL import Image

from augwise.data.loading import load_images
from augwise.progress import Progress
from augwise.sources import open_catalog

FRAMES, HEIGHT, WIDTH = 250, 720, 1280
SIDE = 224


def write_clip(folder, path):
    files = sorted(Path(folder).rglob("*.jpg"))[:3]
    strip = np.hstack([Image.open(file).convert("RGB").resize((WIDTH, HEIGHT)) for file in files])
    noise = np.random.default_rng(0).integers(0, 8, (HEIGHT + FRAMES, WIDTH, 1), np.uint8)  # a sensor's
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "veryfast", "g": "50"}, height=HEIGHT, width=WIDTH)
        for number in range(FRAMES):
            pixels = strip[:, 7 * number : 7 * number + WIDTH].clip(0, 247) + noise[number : number + HEIGHT]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())


def write_repeated(clip, path, times):
    with av.open(path, "w") as container, av.open(clip) as first:
        stream = container.add_stream_from_template(first.streams.video[0])
        for turn in range(times):
            with av.open(clip) as source:
                shift = turn * source.streams.video[0].duration
                for packet in source.demux():
                    if packet.size:
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        container.mux(packet)


def pyav(path, to_rgb):
    with av.open(path) as container:
        container.streams.video[0].codec_context.thread_type = "AUTO"
        for frame in container.decode(video=0):
            if to_rgb:
                frame.to_ndarray(format="rgb24")


def ours(path, read):
    with tempfile.TemporaryDirectory() as os.environ["AUGWISE_CACHE"]:
        load_images(open_catalog(path, read=read), SIDE, Progress(quiet=True))


def seconds(work, *arguments):
    started = time.process_time()
    work(*arguments)
    return time.process_time() - started


def peak_megabytes(*arguments):
    reading, peak = threading.Thread(target=ours, args=arguments), 0
    reading.start()
    while reading.is_alive():
        peak = max(peak, own_memory(os.getpid()))
        time.sleep(0.01)
    return peak / 1e6


if __name__ == "__main__":
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        clip, long = Path(folder, "clip.mp4"), Path(folder, "long.mp4")
        write_clip(sys.argv[1], clip)
        write_repeated(clip, long, 10)
        contenders = {
            "PyAV, decoding alone": lambda: seconds(pyav, clip, False),
            "PyAV, to RGB arrays": lambda: seconds(pyav, clip, True),
            "augwise, pages=all": lambda: seconds(ours, clip, "pages=all"),
            "augwise, frames=16": lambda: seconds(ours, clip, "frames=16"),
        }
        show(f"Processor seconds for {FRAMES} frames of {WIDTH} x {HEIGHT}", interleaved(contenders, 5), 2)
        for path, frames in ((clip, FRAMES), (long, 10 * FRAMES)):
            print(f"Peak memory for all {frames:,} frames: {peak_megabytes(path, 'pages=all'):.0f} MB")
