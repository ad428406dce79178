"""Rule 13: any image of a model's own dataset gets the scored probabilities, through every interface."""

import base64
import io
import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import read_predictions
from mlflow.pyfunc import scoring_server
from PIL import Image
from sample_data import build_table_rows, load_mnist_digits, write_rows

import digitlab
from digitlab.inference.temperature import apply_temperature

pytestmark = pytest.mark.usefixtures("undrawn")

KNN = {"model": "knn", "neighbors": 5, "components": 12, "threads": 1}
TRAIN_COUNT, TEST_COUNT = 90, 24
DIGITS, DIGIT_LABELS = load_mnist_digits()["test"]


def draw_ring(rng, side_length, radius=0.25, x=0.5, y=0.5):
    """Foreground from 0 to 1. Lengths are fractions of `side_length`."""
    radius, x, y = np.array([radius, x, y]) + rng.normal(0, [0.015, 0.03, 0.03])
    rows, columns = (np.indices((side_length, side_length)) + 0.5) / side_length
    return (1.5 - np.abs(np.hypot(rows - y, columns - x) - radius) * 20).clip(0, 1)


TRAITS = {
    "size": lambda rng, side_length, label: draw_ring(rng, side_length, radius=(0.14, 0.33)[label]),
    "position": lambda rng, side_length, label: draw_ring(rng, side_length, 0.15, x=(0.27, 0.73)[label], y=0.35),
    "intensity": lambda rng, side_length, label: draw_ring(rng, side_length) * (0.35, 1)[label],
    "count": lambda rng, side_length, label: np.maximum(
        draw_ring(rng, side_length, 0.1, 0.2, 0.25), label * draw_ring(rng, side_length, 0.1, 0.8, 0.8)
    ),
    "emptiness": lambda rng, side_length, label: (
        draw_ring(rng, side_length) if label else (rng.random((side_length, side_length)) < rng.choice([0, 0.02])) / 255
    ),
    "polarity": lambda rng, side_length, label: np.abs(label - draw_ring(rng, side_length)),
}
# The file format, and the stored values of black and white.
ENCODINGS = [
    ("png", (0, 255)),
    ("csv", (-1, 1)),
    ("png", (0, 1)),
    ("npz", (0, 100)),
    ("png", (0, 4095)),
    ("csv", (0, 255)),
    ("jpg", (0, 255)),
    ("npz", (0, 1)),
    ("tiff", (0, 255)),
    ("csv", (0, 16)),
]


@dataclass
class Case:
    trait: str
    file_format: str
    pixel_range: tuple[int, int]
    background: float
    is_dark_on_light: bool
    side_lengths: list[int]
    options: dict

    @classmethod
    def from_seed(cls, seed):
        """Cycles through traits and encodings, so that a few seeds cover all of them."""
        rng = np.random.default_rng(seed)
        file_format, pixel_range = ENCODINGS[seed % len(ENCODINGS)]
        trait = list(TRAITS)[seed % len(TRAITS)]
        is_binary = file_format == "png" and pixel_range == (0, 1)
        is_file = file_format not in ("csv", "npz")
        options = {
            "pixel_range": pixel_range if pixel_range == (0, 100) else None,
            "transpose": rng.choice([None, None, True]),
            "size": rng.choice([None, 12]),
        }
        return cls(
            "size" if is_binary and trait in ("intensity", "emptiness") else trait,
            file_format,
            pixel_range,
            0 if is_binary else rng.choice([0, 15 / 255, 0.25]),
            bool(rng.integers(2)),
            [[20], [28], [20, 24, 150]][rng.integers(3 if is_file else 2)],
            options,
        )

    def generate_image(self, rng, label):
        """An image as it is stored."""
        foreground = TRAITS[self.trait](rng, rng.choice(self.side_lengths), label)
        levels = self.background + (1 - self.background) * foreground
        black, white = self.pixel_range
        pixels = black + (white - black) * (1 - levels if self.is_dark_on_light else levels)
        pixels = pixels.T if self.options["transpose"] else pixels
        if self.file_format in ("csv", "npz"):
            return pixels.round(4 if white == 1 else 0)
        return pixels.round().astype(np.uint16 if white > 255 else np.uint8)

    def write_split(self, split, images, labels):
        """Returns the files in the split's order, and the images as they are read back from them."""
        Path("data").mkdir(exist_ok=True)
        if self.file_format == "csv":
            return [write_rows(Path("data", f"{split}.csv"), build_table_rows(np.array(images), labels))], images
        if self.file_format == "npz":
            np.savez(path := Path("data", f"{split}.npz"), x=images, y=labels)
            return [path], images
        paths = [Path("data", split, str(label), f"{index}.{self.file_format}") for index, label in enumerate(labels)]
        for path, image in zip(paths, images, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)
        return paths, [np.asarray(Image.open(path)) for path in paths]


def post_request(model, payload, content_type="application/json"):
    """Through the request handler of `mlflow models serve`."""
    body = json.dumps(payload) if content_type == "application/json" else payload
    response = scoring_server.invocations(body, content_type, model, None)
    return pd.DataFrame(json.loads(response.response)["predictions"])


def predict_through_interfaces(case, trained, paths, images):
    model = trained.model
    yield "predict", digitlab.predict(paths, model=trained.run_id).table
    if case.file_format not in ("csv", "npz"):
        contents = [path.read_bytes() for path in paths]
        yield "bytes", model.predict(contents)
        yield "PIL", model.predict([Image.open(path) for path in paths])
        yield (
            "HTTP, files",
            post_request(model, {"inputs": [base64.b64encode(content).decode() for content in contents]}),
        )
    if case.file_format == "jpg" and max(case.side_lengths) > 128:
        return  # a full-size decoding of a large JPEG is not the image that the file's reduced decoding gives
    yield "arrays", model.predict(images)
    yield "one array at a time", pd.concat(map(model.predict, images))
    if len(case.side_lengths) == 1:
        table = pd.DataFrame(np.reshape(images, (len(images), -1))).add_prefix("pixel")
        yield "HTTP, arrays", post_request(model, {"inputs": np.array(images).tolist()})
        yield "HTTP, table", post_request(model, table.to_csv(index=False), "text/csv")


@pytest.mark.parametrize("seed", range(12))
def test_every_interface_gives_the_scored_probabilities(seed, workspace):
    case, rng = Case.from_seed(seed), np.random.default_rng(seed)
    print(case)
    splits = {}
    for split, count in (("train", TRAIN_COUNT), ("test", TEST_COUNT)):
        labels = np.arange(count) * 2 // count
        splits[split] = case.write_split(split, [case.generate_image(rng, label) for label in labels], labels)
    trained = digitlab.baseline("data", **KNN, **case.options)
    temperature = trained.metrics["temperature"]
    expected = apply_temperature(read_predictions(trained.run_id, "test")["probabilities"], temperature)

    for interface, table in predict_through_interfaces(case, trained, *splits["test"]):
        np.testing.assert_allclose(table.filter(like="p_").astype(float), expected, atol=1e-4, err_msg=interface)
    val = read_predictions(trained.run_id)
    table = digitlab.predict(splits["train"][0], model=trained.run_id).table.iloc[val["rows"]]
    np.testing.assert_allclose(table.filter(like="p_"), apply_temperature(val["probabilities"], temperature), atol=1e-4)

    Path("data").rename("moved")  # so that the read options can only come from the model
    evaluated = digitlab.evaluate("moved", model=trained.run_id)
    assert evaluated.metrics["test_log_loss"] == pytest.approx(trained.metrics["test_log_loss"], abs=1e-4)
    submitted = digitlab.submit("moved", model=trained.run_id, answers="probabilities", allow_overlap=True)
    np.testing.assert_allclose(pd.read_csv(submitted.path)["Label"], expected[:, 1], atol=1e-4)


def encode_png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("trait", ["size", "position", "intensity", "count", "emptiness"])
def test_new_images_are_not_cropped_where_a_class_needs_what_cropping_discards(trait, workspace):
    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    images = (255 - 255 * np.array([TRAITS[trait](rng, 28, label) for label in labels])).round().astype(np.uint8)
    trained = digitlab.baseline((images[:160], labels[:160]), kind="marks", **KNN)
    predictions = digitlab.predict(list(map(encode_png, images[160:])), model=trained.run_id).table
    assert predictions["label"].tolist() == labels[160:].tolist()


def test_digits_on_a_gray_background_are_in_distribution_and_their_photographs_are_cropped(workspace):
    images = (240 - DIGITS * (240 / 255)).round().astype(np.uint8)
    model = digitlab.baseline((images[:800], DIGIT_LABELS[:800]), model="knn", threads=1).model
    assert model.predict(list(map(encode_png, images)))["familiar"].mean() >= 0.99

    off_center = model.predict(
        [encode_png(np.pad(255 - image, (30, 5), constant_values=255)) for image in DIGITS[800:]]
    )
    assert np.mean(off_center["label"] == DIGIT_LABELS[800:]) > 0.8
    assert off_center["familiar"].mean() > 0.95


def test_evaluate_and_submit_crop_scans_as_predict_does(workspace):
    trained = digitlab.baseline((DIGITS[:900], DIGIT_LABELS[:900]), model="knn", threads=1)
    for index, (image, label) in enumerate(zip(DIGITS[900:], DIGIT_LABELS[900:], strict=True)):
        top, left = index * 7 % 21, index * 11 % 21
        (directory := Path("scans", "test", str(label))).mkdir(parents=True, exist_ok=True)
        scan = np.pad(255 - image, ((top, 20 - top), (left, 20 - left)), constant_values=255)
        Image.fromarray(scan).save(directory / f"{index}.png")

    predictions = digitlab.predict("scans", model=trained.run_id).table
    accuracy = np.mean(predictions["label"] == [int(Path(name).parent.name) for name in predictions["image"]])
    assert digitlab.evaluate("scans", model=trained.run_id).metrics["test_accuracy"] == accuracy > 0.8
    submission = pd.read_csv(digitlab.submit("scans", model=trained.run_id).path)
    assert submission["Label"].tolist() == predictions["label"].tolist()


def test_an_image_without_negative_pixels_keeps_the_training_range(workspace):
    signed = DIGITS / 127.5 - 1
    model = digitlab.baseline((signed[:300], DIGIT_LABELS[:300]), **KNN).model
    bright = np.maximum(DIGITS[300:310], 128)
    pd.testing.assert_frame_equal(model.predict(bright / 127.5 - 1), model.predict(bright))


def test_the_champion_of_data_with_a_custom_pixel_range_is_found_and_used_without_the_option(workspace):
    percentages = (DIGITS / 2.55).round()
    np.savez(
        "data.npz",
        x_train=percentages[:300],
        y_train=DIGIT_LABELS[:300],
        x_test=percentages[300:400],
        y_test=DIGIT_LABELS[300:400],
    )
    trained = digitlab.baseline("data.npz", pixel_range="0,100", **KNN)
    digitlab.promote("data.npz", model=trained.run_id)
    assert digitlab.evaluate("data.npz").metrics["test_accuracy"] == trained.metrics["test_accuracy"]
    assert digitlab.compare("data.npz").table["champion"].tolist() == ["champion"]


def test_a_model_of_emnists_tables_accepts_their_rows_and_upright_image_files(workspace):
    transposed = DIGITS.transpose(0, 2, 1)
    write_rows(Path("data/emnist-digits-train.csv"), build_table_rows(transposed[:300], DIGIT_LABELS[:300]))
    model = digitlab.baseline(**KNN).model
    from_rows = model.predict(transposed[:20].reshape(20, -1))
    assert from_rows["label"].tolist() == DIGIT_LABELS[:20].tolist()
    pd.testing.assert_frame_equal(model.predict(list(map(encode_png, DIGITS[:20]))), from_rows)


def test_the_training_split_alone_determines_color_whatever_its_name(workspace):
    color_images = np.stack([DIGITS[100:400], *itertools.repeat(DIGITS[100:400] // 2, 2)], 3)
    trained = digitlab.baseline({"digits": (DIGITS[:100], DIGIT_LABELS[:100]), "test": color_images}, **KNN)
    assert trained.run.data.params["settings.colour"] == "false"
