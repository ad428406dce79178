"""The `submit` job: validates a model against the test split, and writes a Kaggle submission."""

from collections.abc import Sequence

import numpy as np

from digitlab.adaptation.eligibility import find_adapted_run
from digitlab.config.base_options import SubmissionOptions
from digitlab.config.options import Submit
from digitlab.console import print_line
from digitlab.data.labels import respell_labels
from digitlab.data.raw_data import RawData
from digitlab.data.source import Split
from digitlab.data.submission import SubmissionSchema, build_submission_schema, format_submission
from digitlab.errors import DigitlabError
from digitlab.evaluation.duplicates import count_overlap, is_leak
from digitlab.execution.champion_lookup import find_serving_champion, load_champion
from digitlab.execution.prediction_inputs import ModelReader
from digitlab.execution.result import Result
from digitlab.execution.session import Session
from digitlab.experiments.drift_summary import create_drift_monitor, report_drift
from digitlab.experiments.evaluation import get_adaptation_metrics
from digitlab.experiments.ood_summary import report_ood_count
from digitlab.output_files import list_data_files, resolve_output_path, write_atomically
from digitlab.registry.holdout_predictions import CandidateModel
from digitlab.registry.task_match import LabeledHashes, match_tasks
from digitlab.tracking import tags
from digitlab.tracking.loading import LoadedModel, load_model
from digitlab.tracking.markdown import escape_markdown, format_artifact_link
from digitlab.tracking.models import get_model_uri
from digitlab.tracking.predictions import read_split_probabilities
from digitlab.tracking.records import find_run
from digitlab.tracking.registry import find_source_run_id


def run(options: Submit, session: Session) -> Result:
    model = load_model(session.store, options.model) if options.model else None
    data = session.open_data(model)
    test_name = find_test_split(data)
    path = resolve_output_path(options.output, list_data_files(data))
    model = model or _load_submission_model(session, test_name)
    reader = session.create_model_reader(model)
    test_split = reader.load_split(test_name)
    schema = get_submission_schema(options, data, model.classes)
    overlap_count = validate_no_test_leak(options, test_split.hashes, model.training_hashes, model.uri)

    with session.start_run(options, "submit", None, {"model": model.uri, "data": data.location}) as run:
        # Stored predictions spare running on the CPU a backbone, or networks that were sized for a GPU.
        source_run = find_run(session.store, find_source_run_id(session.store, model.uri))
        stored_blend = read_split_probabilities(source_run, test_name, test_split.digest)
        table = model.predictor.predict(reader.load_inputs(test_name), stored_blend)
        probabilities = model.get_probabilities(table)
        predicted_classes = [str(model.classes[index]) for index in np.unique(probabilities.argmax(1))]
        _validate_predicted_classes(predicted_classes, data)
        text = format_submission(schema, model.classes, probabilities)
        write_atomically(run.artifacts / "submission.csv", text)
        write_atomically(path, text)

        run.tags |= {tags.DATASET: data.name, tags.SUBMITTED: model.uri}
        run.metrics |= {"submit/rows": len(probabilities), "submit/also_in_train": overlap_count}
        summary = f"{path} ({len(probabilities):,} rows of {_describe_contents(schema)}, from {model.uri})"
        run.description_headline = (
            f"Wrote {escape_markdown(summary)}. See {format_artifact_link(run, 'submission.csv')}."
        )
        print_line(f"Submission: {summary}")
        report_ood_count(run, table, "submit/unfamiliar", "test images")
        report_drift(run, create_drift_monitor(run, model), test_split.images, test_split.hashes, probabilities)
        for warning in _find_warnings(session, reader, test_split, predicted_classes):
            run.log_message(f"  {warning}")
    return Result.from_run(session.store, run.id, path=path, model_uri=model.uri, version=model.uri)


def find_test_split(data: RawData) -> str:
    if "test" in data.splits:
        return "test"
    (name, split), *other_splits = data.splits.items()
    if other_splits or split.labels is not None:
        raise DigitlabError(f"{data.location}: has no test split; expected a 'test' split or a single unlabeled split")
    return name


def get_submission_schema(options: SubmissionOptions, data: RawData, classes: Sequence[object]) -> SubmissionSchema:
    test_split = data.splits[find_test_split(data)]
    return build_submission_schema(
        data.sample_submission, test_split.ids, len(test_split.pixels), classes, options.answers
    )


def validate_no_test_leak(
    options: SubmissionOptions, test_hashes: np.ndarray, training_hashes: np.ndarray, source_name: str
) -> int:
    overlap_count = count_overlap(test_hashes, training_hashes)
    if is_leak(overlap_count, len(test_hashes)) and not options.allow_overlap:
        raise DigitlabError(
            f"{overlap_count:,} of the {len(test_hashes):,} test images are among the training images "
            f"of {source_name}, so its test score would be invalid; to submit anyway, add --allow-overlap true"
        )
    return overlap_count


def _load_submission_model(session: Session, test_name: str) -> LoadedModel:
    """Loads the champion, or its adaptation to these test images if one exists."""
    version = find_serving_champion(session, by_data=True)
    model = load_champion(version)
    if version.outcome != "forced" and CandidateModel.from_version(version, None).is_at_chance:
        raise DigitlabError(f"the champion is no better than chance; to submit it anyway, add --model {version.uri}")
    if adapted_run := find_adapted_run(
        session.store, version.uri, session.create_model_reader(model).load_hashes(test_name)
    ):
        print_line(f"Using the champion's adaptation to these images; --model {version.uri} submits it unadapted")
        return LoadedModel(get_model_uri(adapted_run))
    return model


def _validate_predicted_classes(predicted_classes: list[str], data: RawData) -> None:
    train_split = data.splits.get("train")
    if train_split is None or train_split.labels is None:
        return
    classes = np.unique(train_split.labels).tolist()
    if (unknown_classes := np.setdiff1d(respell_labels(predicted_classes, classes, data.class_codes), classes)).size:
        raise DigitlabError(f"the model predicted {str(unknown_classes[0])!r}, which is not one of the data's labels")


def _describe_contents(schema: SubmissionSchema) -> str:
    if schema.classes is None:
        return "labels"
    return f"the probability of {schema.classes[0]!r}" if len(schema.classes) == 1 else "probabilities"


def _find_warnings(session: Session, reader: ModelReader, test_split: Split, predicted_classes: list[str]) -> list[str]:
    model, run_id = reader.model, find_source_run_id(session.store, reader.model.uri)
    warnings = []
    if get_adaptation_metrics("test", test_split, model.adapted_hashes, model.unlabeled_hashes):
        warnings.append("The model was adapted to these images, without their labels")
    elif len(model.adapted_hashes):
        warnings.append("The model was adapted to other images than these, which usually costs accuracy here")
    train_split = reader.loader.splits.get("train")
    if train_split is not None and train_split.labels is not None:
        labels = respell_labels(train_split.labels, model.classes, train_split.class_codes)
        data = LabeledHashes("", "", np.unique(labels).tolist(), reader.load_hashes("train"), labels)
        match = match_tasks(data, LabeledHashes.from_model(model.uri, run_id))
        if match.shared_count <= min(match.data_count, match.model_count) / 2:
            warnings.append(
                f"The model was trained on other data: its training set has "
                f"{match.shared_count:,} of these training images"
            )
        if staleness := match.describe_staleness():
            warnings.append(f"The model should be retrained: {staleness}")
    if len(predicted_classes) == 1 and len(test_split.images) >= 10:
        warnings.append(f"Every prediction is the same class, {predicted_classes[0]!r}")
    if CandidateModel(model.uri, run_id, is_refit=False).is_at_chance:
        warnings.append("The model is no better than chance on its own validation set")
    return warnings
