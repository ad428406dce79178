"""`distill`: the student learns from its teacher, and inherits what the teacher was trained on."""

import numpy as np
import pytest
from harness import TINY_NETWORK, get_description
from sample_data import build_table_rows, load_small_digits, write_competition, write_rows

import digitlab

pytestmark = pytest.mark.usefixtures("undrawn")

IMAGES, LABELS = load_small_digits()
STUDENT = TINY_NETWORK | {"layers": "c8 bn relu pool d16 bn relu"}


def test_student_of_the_champion_takes_its_data_and_is_ranked_with_its_size(workspace):
    data = write_competition(workspace / "digits")
    teacher = digitlab.baseline(data, model="svm")
    digitlab.promote(data, model=teacher.run_id)
    student = digitlab.distill(**STUDENT | {"epochs": 8})
    assert student.run.data.params["settings.data"] == str(data)
    assert student.run.data.params["settings.model"] == "models:/digitlab-digits/1"
    assert student.metrics["val_accuracy"] > 0.85
    table = digitlab.compare(data).table.set_index("run_id")
    assert table.loc[student.run_id, "size_MB"] < table.loc[teacher.run_id, "size_MB"]


def test_student_inherits_the_training_rows_and_the_metric_of_its_teacher(workspace):
    labeled = IMAGES[:600], LABELS[:600]
    teacher = digitlab.cnn(labeled, extra=(IMAGES[1300:1500], LABELS[1300:1500]), metric="macro_f1", **TINY_NETWORK)
    student = digitlab.distill(labeled, model=teacher.run_id, **STUDENT)
    assert student.run.data.params["settings.metric"] == "macro_f1"
    with pytest.raises(digitlab.DigitlabError, match="allow-overlap"):
        digitlab.submit(write_competition(workspace / "digits", slice(600)), model=student.run_id)


@pytest.mark.slow
def test_teacher_labels_the_unlabeled_images(workspace):
    teacher = digitlab.baseline((IMAGES[:900], LABELS[:900]), model="svm")
    rows = np.concatenate([np.arange(30), np.arange(900, 960)])
    data = {"train": (IMAGES[rows], LABELS[rows]), "test": (IMAGES[1500:], LABELS[1500:])}
    options = STUDENT | {"model": teacher.run_id, "min_steps": 200}
    alone, taught = (digitlab.distill(data, unlabeled=pool, **options) for pool in (None, IMAGES[960:1500]))
    assert taught.metrics["test_accuracy"] > alone.metrics["test_accuracy"] + 0.02


@pytest.mark.slow
def test_teacher_that_saw_the_validation_rows_is_retrained_without_them(workspace, monkeypatch):
    from digitlab.models import network_fitting

    data = write_competition(workspace / "digits", slice(400))
    teacher = digitlab.cnn(data, folds=2, workers=1, **TINY_NETWORK)
    row_counts, fit_network = [], network_fitting.fit_network

    def record_row_count(recipe, train, *arguments):
        row_counts.append(len(train[1]))
        return fit_network(recipe, train, *arguments)

    monkeypatch.setattr(network_fitting, "fit_network", record_row_count)
    student = digitlab.distill(model=teacher.run_id, **STUDENT)
    assert row_counts == [400 - student.metrics["val_rows"]] * 2
    assert "retrained without the validation rows" in get_description(student.run_id)


def test_teacher_of_another_task_is_refused(workspace):
    teacher = digitlab.baseline((IMAGES[:300], LABELS[:300]), model="knn")
    shifted = write_rows(workspace / "shifted.csv", build_table_rows(IMAGES[300:600], (LABELS[300:600] + 1) % 10))
    with pytest.raises(digitlab.DigitlabError, match="no better than chance"):
        digitlab.distill(shifted, model=teacher.run_id, **STUDENT)
    with pytest.raises(digitlab.DigitlabError, match="has different classes"):
        digitlab.distill((IMAGES[:300], LABELS[:300] % 2), model=teacher.run_id, **STUDENT)
