"""How long the painting page's server takes from a stroke to the new prediction.

    python benchmarks/painting.py IMAGES MASKS [--images 10] [--model MODEL]

A simulated user paints three dashes of each class, as MASKS has them, on each image that the page offers.
A stroke's time is that of its three requests: saving it, the marks, and the prediction. Times are CPU seconds.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from augwise.device import Machine
from augwise.labelling.painting.serving import open_painter, painting_app
from augwise.progress import Progress

DASH = 40  # pixels, at most


def dashes(mask, random):
    for number in np.unique(mask).tolist():
        places = np.argwhere(mask == number)
        for row, column in places[random.choice(len(places), 3)].tolist():
            length = int(np.argmin([*(mask[row, column : column + DASH] == number), False]))
            yield {"label": str(number), "radius": 1.5, "points": [(column, row), (column + length - 1, row)]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("masks", type=Path)
    parser.add_argument("--images", type=int, default=10)
    parser.add_argument("--model", default="hf:facebook/dinov2-small")
    given = parser.parse_args()
    options = {"size": None, "strict": False, "read": None, "ignore": None}
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        painter = open_painter(given.model, given.data, folder, None, options, 0, Machine.choose("cpu"), Progress())
        client = painting_app(painter, [], None, "token").test_client()
        key = client.get("/token/state").json["state"]["table"]
        for count in range(1, given.images + 1):
            started = time.process_time()
            query = {"path": client.get("/token/next").json["path"]}
            client.get("/token/prediction", query_string=query)
            opening = time.process_time() - started
            mask = np.asarray(Image.open(given.masks / f"{Path(query['path']).stem}.png"))
            seconds = []
            for stroke in dashes(mask, random):
                client.post(f"/token/classes?table={key}", json={"name": stroke["label"]})
                started = time.process_time()
                assert client.post(f"/token/stroke?table={key}", json=stroke | query).status_code == 200
                client.get("/token/marks", query_string=query)
                if client.get("/token/prediction", query_string=query).json:
                    seconds.append(time.process_time() - started)
            print(f"image {count}: opened in {opening:.2f} s;", end=" ")
            print(f"a stroke {np.median(seconds):.2f} s, at most {max(seconds):.2f}", flush=True)


if __name__ == "__main__":
    main()
