"""Compares a quantized graph with the float32 graph on the model's validation images."""

from dataclasses import dataclass

import numpy as np

from digitlab.console import print_line
from digitlab.cpu_resources import get_default_thread_count
from digitlab.data.dataset import Dataset
from digitlab.data.labels import encode_labels, respell_labels
from digitlab.data.shape import Shape
from digitlab.errors import DigitlabError
from digitlab.evaluation.comparison import compute_paired_difference
from digitlab.execution.session import Session
from digitlab.execution.training_data import try_read_dataset
from digitlab.inference.onnx_graph import OnnxRunner
from digitlab.registry.holdout_predictions import CandidateModel, LabeledRows
from digitlab.tracking.records import RunRecord, find_run
from digitlab.tracking.registry import find_source_run_id

_MAX_ACCURACY_DROP = 0.005


@dataclass(frozen=True)
class LabeledImages:
    images: np.ndarray
    labels: np.ndarray  # indices into the model's classes


def load_validation_images(session: Session, model_uri: str, shape: Shape) -> LabeledImages:
    """The rows that the promotion gate would use: the model's holdout, and any that it has never seen."""
    run_id = find_source_run_id(session.store, model_uri)
    model = CandidateModel(model_uri, run_id, is_refit=False)
    dataset = (
        session.dataset if session.options.data else _find_dataset(session, model, find_run(session.store, run_id))
    )
    rows = LabeledRows.from_dataset(dataset)
    classes = model.manifest.classes
    labels = encode_labels(respell_labels(rows.labels, classes, dataset.source.raw.class_codes), classes)
    indices = np.flatnonzero(model.get_unseen_mask(rows) & (labels >= 0))
    if not len(indices):
        raise DigitlabError(
            f"quantize: {dataset.location} has no image of the model's classes that it was not trained on, so the "
            "change in accuracy cannot be measured; pass the model's own data with --data"
        )
    alignment = model.align(dataset)
    if not np.isin(alignment.hashes[indices], model.val.hashes).any():
        print_line(f"  {dataset.location} has none of the model's validation images, so its other images are used")
    return LabeledImages(alignment.load_images(shape)[indices], labels[indices])


def _find_dataset(session: Session, model: CandidateModel, training_run: RunRecord | None) -> Dataset:
    training_location = training_run.settings.get("data") if training_run else None
    locations = [training_location, "./data"] if training_location else ["./data"]
    for location in locations:
        dataset = try_read_dataset(session, location, training_run)
        if (
            dataset
            and (alignment := model.align(dataset)).may_overlap
            and np.isin(alignment.hashes, model.val.hashes).any()
        ):
            print_line(f"Data: {dataset.location}")
            return dataset
    raise DigitlabError(
        f"quantize: the model's validation images are not in {' or '.join(locations)}, so the change in accuracy "
        "cannot be measured; pass its data, or other labeled images of its classes, with --data"
    )


def compare_graphs(quantized_graph: bytes, float_graph: bytes, validation: LabeledImages) -> dict[str, float]:
    """Raises if the accuracy drops by more than `_MAX_ACCURACY_DROP` and more than sampling noise explains."""
    quantized_labels, float_labels = (
        OnnxRunner(graph, get_default_thread_count())(validation.images).argmax(1)
        for graph in (quantized_graph, float_graph)
    )
    is_correct, was_correct = quantized_labels == validation.labels, float_labels == validation.labels
    difference = compute_paired_difference(is_correct, was_correct, higher_is_better=True)
    if difference.deficit > _MAX_ACCURACY_DROP and difference.is_significantly_worse:
        raise DigitlabError(
            f"quantize: int8 lowers the validation accuracy from {was_correct.mean():.2%} to {is_correct.mean():.2%} "
            f"on {len(is_correct):,} images, so no file was written; export without --quantize, or distill the model"
        )
    return {
        "val_images": len(is_correct),
        "val_accuracy": float(is_correct.mean()),
        "float_val_accuracy": float(was_correct.mean()),
        "val_accuracy_change": difference.mean,
        "val_changed_labels": int(np.count_nonzero(quantized_labels != float_labels)),
    }
