"""The `export` job: writes a model as one ONNX file, optionally with int8 weights."""

from collections.abc import Sequence

from digitlab.config.options import Export
from digitlab.errors import DigitlabError
from digitlab.execution.champion_lookup import choose_model
from digitlab.execution.result import Result
from digitlab.execution.session import Session
from digitlab.experiments.quantization_check import compare_graphs, load_validation_images
from digitlab.inference.merged_onnx import choose_export_shape, export_merged_graph
from digitlab.inference.onnx_graph import ModelComponent
from digitlab.inference.quantization import is_forest, quantize_components
from digitlab.output_files import resolve_output_path, write_atomically
from digitlab.tracking.models import read_components
from digitlab.tracking.runs import Run


def run(options: Export, session: Session) -> Result:
    path = resolve_output_path(options.output, [])
    model = choose_model(session)
    components = read_components(model.uri)
    shape = choose_export_shape(components, model.manifest.preprocessor)
    graph_settings = shape, model.classes, model.manifest.temperature, model.manifest.offsets
    graph = float_graph = export_merged_graph(components, *graph_settings)
    validation = None
    if options.quantize == "int8":
        if all(map(is_forest, components)):
            raise DigitlabError(
                f"quantize: {model.uri} is a random forest, which has no weights to quantize; "
                "export it without --quantize, or distill it into a network"
            )
        validation = load_validation_images(session, model.uri, shape)
        graph = export_merged_graph(quantize_components(components), *graph_settings)

    with session.start_run(options, "export", None, {"model": model.uri}) as run:
        metrics: dict[str, float] = {"bytes": len(graph)}
        if validation:
            metrics |= {"float_bytes": len(float_graph), **compare_graphs(graph, float_graph, validation)}
        write_atomically(path, graph)
        run.metrics |= {f"export/{name}": value for name, value in metrics.items()}
        axes = ", ".join(map(str, shape.axes))
        run.log_message(f"Wrote {model.uri} to {path} ({_format_size(len(graph))})")
        run.log_message(f"  Input: 'pixels', uint8 of shape (rows, {axes}). Output: 'probabilities'")
        if validation:
            _report_quantization(run, metrics, components)
    return Result.from_run(session.store, run.id, path=path, model_uri=model.uri)


def _report_quantization(run: Run, metrics: dict[str, float], components: Sequence[ModelComponent]) -> None:
    run.log_message(
        f"  Size: {_format_size(metrics['bytes'])} with int8 weights, {_format_size(metrics['float_bytes'])} without"
        + ("; its random forest is not quantized" if any(map(is_forest, components)) else "")
    )
    run.log_message(
        f"  Validation accuracy: {metrics['val_accuracy']:.2%} with int8 weights, {metrics['float_val_accuracy']:.2%} "
        f"without ({100 * metrics['val_accuracy_change']:+.2f} points); the label changed for "
        f"{metrics['val_changed_labels']:,} of {metrics['val_images']:,} images"
    )
    if any(component.saw_holdout for component in components):
        run.log_message("  The model was trained on its validation images, so both accuracies are optimistic")


def _format_size(byte_count: float) -> str:
    return f"{byte_count / 1e6:.1f} MB" if byte_count >= 1e6 else f"{byte_count / 1e3:.1f} kB"
