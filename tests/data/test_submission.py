"""A submission follows the schema of the sample submission."""

from dataclasses import replace

import numpy as np
import pytest
from sample_data import write_rows

from digitlab.data.submission import (
    SampleSubmission,
    build_submission_schema,
    format_submission,
    read_sample_submission,
)
from digitlab.errors import DigitlabError

TWO_CLASS_PROBABILITIES, THREE_CLASS_PROBABILITIES = (
    np.array([[0.75, 0.25], [0.125, 0.875]]),
    np.array([[0.5, 0.375, 0.125], [0.0, 0.25, 0.75]]),
)


@pytest.fixture
def format_lines(tmp_path):
    def format_from_sample(sample, classes, probabilities, answers="auto", class_codes=None, **csv_options):
        sample_submission = (
            read_sample_submission(write_rows(tmp_path / "sample.csv", sample, **csv_options)) if sample else None
        )
        sample_submission = replace(sample_submission, class_codes=class_codes) if class_codes else sample_submission
        schema = build_submission_schema(sample_submission, None, len(probabilities), classes, answers)
        return format_submission(schema, classes, probabilities).splitlines()

    return format_from_sample


def build_sample(columns, cell):
    return [["id", *columns], *([row, *[cell] * len(columns)] for row in (1, 2))]


@pytest.mark.parametrize(
    ("column", "cell", "classes", "expected"),
    [
        ("target", 0.5, [0, 1], ["1,0.25", "2,0.875"]),
        ("target", "1e-05", [0, 1], ["1,0.25", "2,0.875"]),
        ("probability", 0, [0, 1], ["1,0.25", "2,0.875"]),
        ("is_cat", 0.5, ["cat", "dog"], ["1,0.75", "2,0.125"]),
        ("label", 0, [0, 1], ["1,0", "2,1"]),
        ("label", 0.5, ["0.5", "1.5"], ["1,0.5", "2,1.5"]),
        ("problem", "cat", ["cat", "dog"], ["1,cat", "2,dog"]),
    ],
)
def test_single_column_contains_a_label_or_a_binary_probability(column, cell, classes, expected, format_lines):
    assert format_lines(build_sample([column], cell), classes, TWO_CLASS_PROBABILITIES) == [f"id,{column}", *expected]


@pytest.mark.parametrize(
    ("columns", "classes"),
    [
        (["c", "a", "b"], ["a", "b", "c"]),
        (["Class_11", "Class_1", "Class_2"], [1, 2, 11]),
        (["c2", "c0", "c1"], [0, 1, 2]),
        (["p_wild cat", "p_cat", "p_dog"], ["cat", "dog", "wild cat"]),
    ],
)
def test_probability_columns_are_matched_to_classes_by_name(columns, classes, format_lines):
    assert format_lines(build_sample(columns, 0), classes, THREE_CLASS_PROBABILITIES)[1:] == [
        "1,0.125,0.5,0.375",
        "2,0.75,0.0,0.25",
    ]


def test_answers_option_overrides_the_inferred_format(format_lines):
    assert format_lines(build_sample(["target"], 0), [0, 1], TWO_CLASS_PROBABILITIES, "probabilities")[1] == "1,0.25"
    assert format_lines(build_sample(["target"], 0.5), [0, 1], TWO_CLASS_PROBABILITIES, "labels")[1] == "1,0"
    assert format_lines(None, [0, 1, 2], THREE_CLASS_PROBABILITIES, "probabilities")[:2] == [
        "ImageId,0,1,2",
        "1,0.5,0.375,0.125",
    ]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (build_sample(["a", "b", "x"], 0), "in columns named after them"),
        (build_sample(["a", "b"], 0), "probabilities of the 3 classes"),
        (build_sample(["target"], 0.5), "one column cannot contain"),
    ],
)
def test_sample_with_unsupported_schema_is_rejected(sample, message, format_lines):
    with pytest.raises(DigitlabError, match=message):
        format_lines(sample, ["a", "b", "c"], THREE_CLASS_PROBABILITIES)


@pytest.mark.parametrize("pattern", ["{}", "test_{}.png"])
@pytest.mark.parametrize("first_id", [0, 1])
def test_consecutive_ids_map_to_rows_in_any_order(pattern, first_id, format_lines):
    ids = sorted(pattern.format(first_id + row) for row in range(12))
    lines = format_lines([["id", "label"], *([name, 0] for name in ids)], range(12), np.eye(12))
    assert lines[1:] == sorted(
        (f"{pattern.format(first_id + row)},{row}" for row in range(12)), key=lambda line: line.split(",")[0]
    )


def test_other_ids_map_in_file_order_and_trailing_commas_are_ignored(format_lines):
    assert format_lines(
        [["id", "label"], [70, 0], [5, 0]], [0, 1], TWO_CLASS_PROBABILITIES, delimiter=", ", newline=",\r\n"
    ) == [
        "id,label",
        "70,0",
        "5,1",
    ]


FOUR_CLASS_PROBABILITIES = np.array([[0.1, 0.4, 0.2, 0.3], [0.5, 0.0, 0.5, 0.0]])
ANIMALS = ["cat", "dog", "wild", "wild cat"]


@pytest.mark.parametrize(
    ("cell", "classes", "expected"),
    [
        ("0 1 2", range(4), ["1 3 2", "0 2 1"]),
        ("0 0", range(4), ["1 3", "0 2"]),
        ("0 1 2 3 4", range(4), ["1 3 2 0", "0 2 1 3"]),
        ("0|1|2", range(4), ["1|3|2", "0|2|1"]),
        ("0;1", range(4), ["1;3", "0;2"]),
        ('"0,1"', range(4), ['"1,3"', '"0,2"']),
        ('"0, 1, 2"', range(4), ['"1, 3, 2"', '"0, 2, 1"']),
        ("0 1 2", "abcd", ["b d c", "a c b"]),
        ("label1 label2", "abcd", ["b d", "a c"]),
        ("unseen a b", "abcd", ["b d c", "a c b"]),
        ("wild cat dog", ANIMALS, ["dog wild cat", "cat wild"]),
        ("wild cat;wild cat", ANIMALS, ["dog;wild cat", "cat;wild"]),
        ("wild_cat dog", ANIMALS, ["dog wild_cat", "cat wild"]),
    ],
)
def test_sample_with_label_lists_produces_top_k_labels(cell, classes, expected, format_lines):
    assert format_lines(build_sample(["label"], cell), classes, FOUR_CLASS_PROBABILITIES)[1:] == [
        f"1,{expected[0]}",
        f"2,{expected[1]}",
    ]


@pytest.mark.parametrize("cell", ["wild cat", "Wild Cat", "wild dog", "big wild cat", "not known yet", "class 0"])
def test_class_name_with_spaces_is_one_label(cell, format_lines):
    classes = ["cat", "sea lion", "wild", "wild cat"]
    assert format_lines(build_sample(["label"], cell), classes, FOUR_CLASS_PROBABILITIES)[1:] == ["1,sea lion", "2,cat"]


@pytest.mark.parametrize("cell", ["0,5", "0,1"])
def test_decimal_comma_is_not_a_label_separator(cell, format_lines):
    assert format_lines(build_sample(["target"], cell), [0, 1], TWO_CLASS_PROBABILITIES, delimiter=";")[1] == "1,0.25"


@pytest.mark.parametrize(
    ("columns", "cell", "expected"),
    [
        (["pred1", "pred2", "pred3"], 0, "1,1,3,2"),
        (["label_0", "label_1"], "", "1,1,3"),
        (["first", "second"], 0, "1,1,3"),
        (["top1", "top2", "top3", "top4"], 0, "1,1,3,2,0"),
        (["class_0", "class_1", "class_2", "class_3"], 0, "1,0.1,0.4,0.2,0.3"),
    ],
)
def test_numbered_columns_contain_top_k_labels_unless_they_name_the_classes(columns, cell, expected, format_lines):
    assert format_lines(build_sample(columns, cell), range(4), FOUR_CLASS_PROBABILITIES)[1] == expected


BIRD_CODES = {"wren": "0", "heron": "1", "kite": "2"}


@pytest.mark.parametrize(
    ("columns", "cell", "classes", "class_codes", "expected"),
    [
        (["label"], 0, ["heron", "kite", "wren"], BIRD_CODES, "1,1"),
        (["label"], "?", ["heron", "kite", "wren"], BIRD_CODES, "1,1"),
        (["label"], "kite", ["heron", "kite", "wren"], BIRD_CODES, "1,heron"),
        (["label"], "kite", [0, 1, 2], BIRD_CODES, "1,wren"),
        (["label"], "0 1", ["heron", "kite", "wren"], BIRD_CODES, "1,1 2"),
        (["c0", "c1", "c2"], 0, ["heron", "kite", "wren"], BIRD_CODES, "1,0.125,0.5,0.375"),
        (["wren", "heron", "kite"], 0, [0, 1, 2], BIRD_CODES, "1,0.5,0.375,0.125"),
        (["label"], 7, ["00006", "00007", "00008"], None, "1,6"),
        (["label"], "00007", ["00006", "00007", "00008"], None, "1,00006"),
        (["label"], "007", [6, 7, 8], None, "1,006"),
    ],
)
def test_labels_are_spelled_as_in_the_sample(columns, cell, classes, class_codes, expected, format_lines):
    sample = build_sample(columns, cell)
    assert format_lines(sample, classes, THREE_CLASS_PROBABILITIES, class_codes=class_codes)[1] == expected


def test_binary_probability_is_that_of_code_1_whatever_its_name(format_lines):
    sample, class_codes = build_sample(["target"], 0.5), {"normal": "0", "defect": "1"}
    assert format_lines(sample, ["defect", "normal"], TWO_CLASS_PROBABILITIES, class_codes=class_codes)[1] == "1,0.75"


@pytest.mark.parametrize("rows", [None, [["ImageId", "Label"], ["a", "0"], ["b", "0"], ["c", "0"]]])
def test_skipped_test_image_keeps_its_row(rows):
    schema = build_submission_schema(SampleSubmission(rows=rows, skipped_ids={1: "b"}), np.array(["a", "c"]), 2, [0, 1])
    assert format_submission(schema, [0, 1], TWO_CLASS_PROBABILITIES).split() == ["ImageId,Label", "a,0", "b,1", "c,1"]
