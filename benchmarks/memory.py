"""Training on more decoded images than the process may hold: 50,000 photographs of 224x224 pixels, 7.5 GB."""

import os
import re
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks.commands import build_command, get_latest_metrics, run_timed
from benchmarks.training import print_heading, print_row

IMAGE_COUNT, SIDE_LENGTH, CLASS_COUNT = 50_000, 224, 10
TILE_LENGTH = SIDE_LENGTH // 2


def write_photographs(directory, image_count):
    """Mosaics of four random crops of two photographs, so that none is a near-duplicate. The class sets one crop."""
    rng = np.random.default_rng(0)
    scene = np.hstack(load_sample_images().images)
    limits = np.subtract(scene.shape[:2], TILE_LENGTH)
    for index in range(image_count):
        corners, label = rng.integers(limits, size=(4, 2)), index % CLASS_COUNT
        corners[0, 1] = (corners[0, 1] + label * limits[1]) // CLASS_COUNT
        tiles = [scene[top : top + TILE_LENGTH, left : left + TILE_LENGTH] for top, left in corners]
        path = Path(directory, str(label), f"{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])])).save(path)


def get_total_anonymous_bytes(process):
    """RssAnon of the process and its descendants. It excludes mapped files, whose pages the kernel can reclaim."""
    statuses = [Path(f"/proc/{member.pid}/status").read_text() for member in [process, *process.children(True)]]
    return sum(1024 * int(size) for size in re.findall(r"RssAnon:\s*(\d+)", "".join(statuses)))


def measure_memory(device, image_count=IMAGE_COUNT, **options):
    """Needs Linux, and 10 GB of disk space in the working directory."""
    write_photographs("mosaics", image_count)
    options = {"data": "mosaics", "size": SIDE_LENGTH, "epochs": 0.02, "device": device, **options}
    print_heading(f"`cnn` on {image_count:,} photographs", "Whole command", "Training", "Peak anonymous memory")
    with mock.patch.dict(os.environ, DIGITLAB_CACHE=str(Path("cache").resolve())):
        for name in ("first command", "second command"):
            seconds, memory = run_timed(build_command("command", "cnn", options), get_total_anonymous_bytes)
            print_row(
                name, f"{seconds:.0f} s", f"{get_latest_metrics('cnn')['train_seconds']:.0f} s", f"{memory:.1f} GB"
            )
