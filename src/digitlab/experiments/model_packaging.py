"""Writes a trained model's files: its components, preprocessors, OOD detector, hashes and manifest."""

import json
import shutil

import numpy as np

from digitlab.data.dataset import Dataset
from digitlab.evaluation.ood_detector import fit_ood_detector
from digitlab.inference.onnx_graph import ModelComponent, get_input_shapes
from digitlab.inference.preprocessor_validation import fit_inference_preprocessors
from digitlab.tracking.formats import FORMAT_VERSION
from digitlab.tracking.models import MemberIds, TrainingHashes, save_pyfunc
from digitlab.tracking.runs import Run


def save_model(
    run: Run,
    dataset: Dataset,
    components: list[ModelComponent],
    temperature: float,
    training_hashes: TrainingHashes,
    members: MemberIds,
    offsets: np.ndarray | None = None,
) -> None:
    """The model includes a copy of the validation predictions, so that they survive deletion of the run."""
    directory = run.staging_directory / "parts"
    directory.mkdir()
    feature_graphs = dict.fromkeys(graph for component in components for graph in component.feature_graphs)
    feature_names = {graph: f"features-{index}.onnx" for index, graph in enumerate(feature_graphs)}
    for graph, name in feature_names.items():
        (directory / name).write_bytes(graph)
    for index, component in enumerate(components):
        (directory / f"{index}.onnx").write_bytes(component.graph)
        if component.torch_weights:
            (directory / f"{index}.safetensors").write_bytes(component.torch_weights)
        if component.recipe:
            (directory / f"{index}.yaml").write_text(component.recipe, "utf-8")
    views = [dataset.with_shape(shape) for shape in get_input_shapes(components)]
    primary, *other_inputs = (
        preprocessor.to_manifest() for preprocessor in fit_inference_preprocessors(views, components, temperature)
    )
    ood_detector = fit_ood_detector(views[0])
    (directory / "strangeness.onnx").write_bytes(ood_detector.graph)
    np.savez(
        directory / "val_ood_scores.npz",
        scores=ood_detector.val_scores.astype(np.float32),
        labels=ood_detector.val_labels.astype(np.int16),
    )
    manifest = {
        "format": FORMAT_VERSION,
        "dataset": dataset.name,
        "identity": dataset.identity,
        "hash_shape": dataset.hash_shape,
        "classes": dataset.classes,
        "rows": len(dataset.hashes),
        "most_strangeness": ood_detector.threshold,
        "is_balanced": dataset.is_balanced,
        "temperature": temperature,
        "metric": dataset.metric_name,
        **({} if offsets is None else {"decision_offsets": offsets.tolist()}),
        "parts": [
            {
                "graph": f"{index}.onnx",
                "weight": component.weight,
                "saw_holdout": component.saw_holdout,
                "shape": component.shape,
                "features": [feature_names[graph] for graph in component.feature_graphs],
                "pretrained": component.pretrained,
            }
            for index, component in enumerate(components)
        ],
        "members": members.included,
        "trained": members.trained,
        **primary,
        "other_inputs": other_inputs,
    }
    (directory / "manifest.json").write_text(json.dumps(manifest, indent=2), "utf-8")
    np.save(
        directory / "training_hashes.npy",
        np.append(dataset.hashes, np.setdiff1d(training_hashes.labeled, dataset.hashes)),
    )
    np.save(directory / "training_labels.npy", dataset.labels.astype(np.int16))
    input_hashes = np.concatenate([view.input_hashes for view in views])
    np.save(directory / "input_hashes.npy", input_hashes[~np.isin(input_hashes, dataset.hashes)])
    np.save(directory / "adapted_hashes.npy", training_hashes.adapted)
    np.save(directory / "unlabeled_hashes.npy", training_hashes.unlabeled)
    shutil.copy(run.artifacts / "predictions" / "val.npz", directory)
    temporary_directory = run.staging_directory / "draft"
    save_pyfunc(temporary_directory, directory, dataset.classes, run.id)
    temporary_directory.rename(run.model_directory)
    shutil.rmtree(directory)
