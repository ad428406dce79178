"""The `predict` job: batch inference on image files, tables and arrays."""

from pathlib import Path

import numpy as np

from digitlab.config.fields import InMemory
from digitlab.config.options import Predict
from digitlab.console import print_line, print_table
from digitlab.data.labels import BLANK_LABEL
from digitlab.execution.champion_lookup import choose_model
from digitlab.execution.prediction_inputs import list_input_files, read_input_files, read_input_object
from digitlab.execution.read_settings import get_read_options
from digitlab.execution.result import Result
from digitlab.execution.session import Session
from digitlab.experiments.drift_summary import create_drift_monitor, report_drift
from digitlab.experiments.ood_summary import report_ood_count
from digitlab.experiments.review_list import resolve_review_path, write_review_list
from digitlab.inference.blank_images import mark_blank_images
from digitlab.output_files import resolve_output_path, write_atomically
from digitlab.reports.predictions import report_model_inputs
from digitlab.reports.style import format_csv
from digitlab.tracking.markdown import escape_markdown


def run(options: Predict, session: Session) -> Result:
    inputs = options.inputs
    paths = () if isinstance(inputs, InMemory) else inputs
    files = [file for input_path in paths for file in list_input_files(Path(input_path).expanduser())]
    csv_path, figure_path = (
        resolve_output_path(output, files) if output else None for output in (options.output, options.figure)
    )
    written_paths = [path for path in (csv_path, figure_path) if path]
    review_path = resolve_review_path(session.store, files, written_paths) if options.review_count else None
    model = choose_model(session)
    print_line(f"Model: {model.uri}")
    if isinstance(inputs, InMemory):
        batch = read_input_object(inputs, model, get_read_options(options))
    else:
        batch = read_input_files(files, model, get_read_options(options))
    names, images = batch.names, batch.inputs[model.shape]

    settings = {"model": model.uri, "inputs": f"{len(files)} file(s)" if files else inputs}
    with session.start_run(options, "predict", None, settings) as run:
        table = model.predictor.predict(batch.inputs).astype({"label": object})
        probabilities = model.get_probabilities(table).copy()
        is_blank = mark_blank_images(images, table, model.predictor.preprocessors[0])
        table.loc[is_blank, table.columns[1:].drop("familiar", errors="ignore")] = np.nan
        table.loc[is_blank, "label"] = BLANK_LABEL
        if figure_path:
            titles = [Path(name).name for name in names]
            report_model_inputs(figure_path, titles, images, model.get_probabilities(table), model.classes)
        table.insert(0, "image", names)
        if csv_path:
            # Relative paths are read from a table's own directory, so elsewhere `--extra` needs absolute ones.
            needs_paths = csv_path.parent != Path.cwd() and not all(file.is_absolute() for file in files)
            path_column = {"path": [str(Path.cwd() / name) for name in names]} if needs_paths else {}
            write_atomically(csv_path, format_csv(table.assign(**path_column)))
        run.metrics |= {"predict/images": len(table), "predict/blank": int(is_blank.sum())}
        run.description_headline = escape_markdown(
            f"Labeled {len(table):,} images with {model.uri}" + (f", in {csv_path}" if csv_path else "")
        )
        print_table(table.filter(["image", "label", "confidence", "familiar"]), max_rows=10 if csv_path else len(table))
        report_ood_count(run, table, "predict/unfamiliar", "images")
        report_drift(run, create_drift_monitor(run, model), images, batch.hashes, probabilities)
        if review_path and options.review_count:
            written_paths += write_review_list(
                run, review_path, model, batch, probabilities, is_blank, options.review_count
            )
    for written_path in written_paths:
        print_line(f"Wrote {written_path}")
    result_path = csv_path or (review_path if review_path in written_paths else None)
    return Result.from_run(session.store, run.id, table=table, path=result_path, model_uri=model.uri)
