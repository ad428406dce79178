"""Training on a directory of 2,000 photographs of 12 megapixels, a phone camera's resolution."""

import os
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks.commands import get_latest_metrics, run_job
from benchmarks.training import print_heading, print_row

IMAGE_COUNT, DISTINCT_COUNT, IMAGE_SIZE = 2000, 40, (4032, 3024)


def write_photographs(directory):
    """Upscaled crops of two photographs, with sensor noise. Most are hard links, which take as long to decode."""
    rng = np.random.default_rng(0)
    noise = rng.integers(0, 14, (*IMAGE_SIZE[::-1], 3), np.uint8)
    scenes = load_sample_images().images
    for index in range(IMAGE_COUNT):
        path = Path(directory, "ab"[index % 2], f"{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        if index >= DISTINCT_COUNT:
            os.link(path.with_name(f"{index % DISTINCT_COUNT}.jpg"), path)
            continue
        top, left = rng.integers(0, 120, 2)
        crop = Image.fromarray(scenes[index % 2][top : top + 300, left : left + 400]).resize(IMAGE_SIZE)
        Image.fromarray(np.minimum(crop, 240) + noise).save(path, quality=92)
    return path.stat().st_size


def measure_large_photographs(device):
    size = write_photographs("photographs")
    seconds, memory = run_job("cnn", data="photographs", device=device)
    print_heading("`cnn` on", "Whole command", "Training", "Peak memory")
    description = f"{IMAGE_COUNT:,} JPEGs of 12 megapixels and {size / 1e6:.1f} MB"
    print_row(
        description, f"{seconds:.0f} s", f"{get_latest_metrics('cnn')['train_seconds']:.0f} s", f"{memory:.1f} GB"
    )
