"""Writes `review.csv`: the images that are most worth labeling, in a form that `--extra` reads."""

import hashlib
import io
import math
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from digitlab.console import print_line
from digitlab.data.hashing import hash_images
from digitlab.data.image_loader import ImageLoader
from digitlab.data.image_view import iterate_batches, select_images
from digitlab.data.near_duplicates.detection import compute_cluster_keys
from digitlab.data.preprocessor import Preprocessor
from digitlab.data.readers.image_decoding import has_image_suffix
from digitlab.errors import DigitlabError
from digitlab.evaluation.active_learning import select_informative_images
from digitlab.execution.prediction_inputs import PredictionBatch, build_image_file_split
from digitlab.output_files import resolve_output_path, write_atomically
from digitlab.reports.contact_sheets import list_contact_sheets, report_contact_sheets
from digitlab.reports.style import format_csv
from digitlab.tracking import tags
from digitlab.tracking.loading import LoadedModel
from digitlab.tracking.markdown import format_artifact_link
from digitlab.tracking.records import find_latest_tag
from digitlab.tracking.runs import Run
from digitlab.tracking.store import Store

_STEM = "review"


def resolve_review_path(store: Store, input_paths: list[Path], output_paths: list[Path]) -> Path:
    """An existing file is replaced only if a run has logged the same bytes, so that no label is ever lost."""
    path = resolve_output_path(f"{_STEM}.csv", input_paths)
    sheet_path = resolve_output_path(f"{_STEM}.png", input_paths)
    if conflict := next((output for output in output_paths if output in (path, sheet_path)), None):
        raise DigitlabError(f"{conflict.name}: is written by --review-count; choose another output path")
    if path.exists() and not find_latest_tag(store, {tags.REVIEW: _compute_file_digest(path)}, tags.REVIEW):
        raise DigitlabError(f"{path}: may have corrected labels, and would be overwritten; rename or delete it first")
    return path


def write_review_list(
    run: Run,
    path: Path,
    model: LoadedModel,
    batch: PredictionBatch,
    probabilities: np.ndarray,
    is_blank: np.ndarray,
    count: int,
) -> list[Path]:
    """Returns the paths of the table and its contact sheets."""
    images = batch.inputs[model.shape]
    pool = _select_pool(model, batch, is_blank)
    rows = pool[select_informative_images(select_images([images], pool), probabilities[pool], count)]
    # By class, because an image that differs from its neighbors is quick to spot.
    rows = rows[np.lexsort((probabilities[rows].max(1), probabilities[rows].argmax(1)))]
    run.metrics["predict/review_images"] = len(rows)
    if len(rows) < count:
        run.log_message(
            f"Only {len(rows):,} images can be reviewed; any others are blank, duplicates, or in the model's own data"
        )
    if not len(rows):
        return []
    if evaluation_count := int(model.predictor.preprocessors[0].is_known(images[rows]).sum()):
        run.log_message(
            f"{evaluation_count:,} of the images to review are in an evaluation split of the model's data, "
            "so --extra drops them while that split is part of --data"
        )
    table = pd.DataFrame(
        {
            "number": np.arange(1, len(rows) + 1),
            "label": [model.classes[index] for index in probabilities[rows].argmax(1)],
            "confidence": probabilities[rows].max(1),
            "path": _provide_image_files(path.with_name(f"{_STEM}-images"), model, batch, rows),
            "image": [batch.names[row] for row in rows],
        }
    )
    text = format_csv(table)
    # Without a byte order mark, Excel reads UTF-8 in a legacy encoding.
    write_atomically(logged_path := run.artifacts / path.name, text.encode("ascii" if text.isascii() else "utf-8-sig"))
    logged_sheets = report_contact_sheets(run.artifacts, _STEM, [images[row] for row in rows], table["label"].tolist())
    run.tags[tags.REVIEW] = _compute_file_digest(logged_path)
    links = (format_artifact_link(run, name) for name in (logged_path.name, logged_sheets[0].name))
    run.description_paragraphs.append("The images to review are in {} and {}.".format(*links))

    for stale_sheet in list_contact_sheets(path.parent, _STEM):
        stale_sheet.unlink()
    written_paths = [path, *(path.with_name(sheet.name) for sheet in logged_sheets)]
    for source, target in zip([logged_path, *logged_sheets], written_paths, strict=True):
        write_atomically(target, source.read_bytes())
    print_line(f"Selected {len(rows):,} images to review: correct their labels, then train with --extra {path.name}")
    return written_paths


def _select_pool(model: LoadedModel, batch: PredictionBatch, is_blank: np.ndarray) -> np.ndarray:
    """Indices of the images that the model has no label for, with one of each cluster of near-duplicates."""
    hash_preprocessor = Preprocessor(model.manifest.hash_shape, is_range_fixed=True)
    is_labeled = np.zeros(len(is_blank), bool)
    # `--extra` may have read the source file or its copy, and may have inverted either.
    for images in (batch.hashed_images, batch.inputs[model.shape]):
        masks = []
        for chunk in map(hash_preprocessor.transform_arrays, iterate_batches(images)):
            masks.append(np.isin([hash_images(chunk), hash_images(255 - chunk)], model.training_hashes).any(0))
        is_labeled |= np.concatenate(masks)
    rows = np.flatnonzero(~is_blank & ~is_labeled)
    if not len(rows):
        return rows
    keys = compute_cluster_keys(
        select_images([batch.hashed_images], rows), batch.hashes[rows], np.zeros(len(rows), int)
    )
    return rows[np.unique(keys, return_index=True)[1]]


def _provide_image_files(directory: Path, model: LoadedModel, batch: PredictionBatch, rows: np.ndarray) -> list[str]:
    """Absolute paths of files that `--extra` reads as the model saw them: the source files, or else PNG copies.

    `--extra` does not crop, transpose or rescale as the model does, and a table may be replaced before training.
    """
    images = batch.inputs[model.shape].take(rows, 0)
    sources = {index: path for index, row in enumerate(rows) if (path := batch.paths[row]) and has_image_suffix(path)}
    paths = {}
    if sources:
        loader = ImageLoader({_STEM: build_image_file_split(list(sources.values()))}, transposes_emnist=False)
        plain_images = loader.load(_STEM, Preprocessor(model.shape, is_range_fixed=True))
        for (index, source), image in zip(sources.items(), plain_images, strict=True):
            if np.array_equal(image, images[index]):
                paths[index] = Path(source).absolute()
    is_downscaled = math.prod(model.shape) < math.prod(model.manifest.hash_shape)
    if is_downscaled and not (sources and model.manifest.preprocessor.crop):
        images = batch.hashed_images.take(rows, 0)
    for index, image_hash in enumerate(hash_images(images).tolist()):
        if index not in paths:
            paths[index] = directory / f"{image_hash:016x}.png"  # by content, so that earlier lists stay valid
            Image.fromarray(images[index]).save(content := io.BytesIO(), "PNG")
            write_atomically(paths[index], content.getvalue())
    return [str(paths[index]) for index in range(len(rows))]


def _compute_file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
