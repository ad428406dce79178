"""Prediction through the Python model, the scoring server and the `predict` command."""

import base64
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import requests
from harness import BIN, TINY_NETWORK, find_free_port, is_listening, run_command, start_process, wait_until
from mlflow import MlflowException
from PIL import ExifTags, Image, ImageDraw
from sample_data import build_table_rows, load_mnist_digits, load_small_digits, load_small_photographs, write_rows

import digitlab

IMAGES, LABELS = (array[:100] for array in load_mnist_digits()["test"])
FLAT = IMAGES.reshape(100, -1)
TABLE = pd.DataFrame(FLAT, columns=[f"pixel{index}" for index in range(784)])
SEVEN = IMAGES[LABELS == 7][0]


@pytest.fixture(scope="module")
def model(shared_workspace):
    return digitlab.promote(model=digitlab.cnn(recipe="sprint", augment=True, threads=1).run_id).model


@pytest.fixture(scope="module")
def expected(model):
    return model.predict(IMAGES)


INPUT_FORMATS = {
    "flat": FLAT,
    "channel last": IMAGES[..., None],
    "channel first": IMAGES[:, None],
    "lists": FLAT.tolist(),
    "floats": FLAT.astype(float),
    "0 to 1": FLAT / np.float32(255),
    "frame": TABLE,
    "frame of 0 to 1": TABLE / 255,
    "frame with id and label": TABLE.assign(id=[f"row {index}" for index in range(100)], label=LABELS),
    "frame with other ids": TABLE.assign(row_id=1, image_id="a", labels=LABELS, font="Arial"),
    "frame of 1x1, sorted": TABLE.set_axis([f"{y}x{x}" for y in range(1, 29) for x in range(1, 29)], axis=1).sort_index(
        axis=1
    ),
    "dark on light": 255 - IMAGES,
    "color": np.repeat(IMAGES[..., None], 3, 3),
    "frame with sorted names": TABLE[sorted(TABLE)],
    "frame of arrays": pd.DataFrame({"image": list(IMAGES)}),
}


@pytest.mark.parametrize("format_name", INPUT_FORMATS)
def test_every_input_format_gives_the_same_predictions(format_name, model, expected):
    assert list(expected) == ["label", "confidence", *(f"p_{digit}" for digit in range(10)), "familiar"]
    pd.testing.assert_frame_equal(model.predict(INPUT_FORMATS[format_name]), expected, atol=1e-5)


def test_one_image_needs_no_batch_and_a_nearly_blank_one_is_not_rescaled(model, expected):
    assert model.predict(IMAGES[3])["label"][0] == model.predict(FLAT[3])["label"][0] == expected["label"][3]
    faint = (IMAGES[:1] > 127).astype(np.uint8)
    pd.testing.assert_frame_equal(model.predict(faint), model.predict(np.concatenate([faint, IMAGES]))[:1], atol=1e-5)


def test_a_model_uses_the_pixel_range_of_its_training_file(shared_workspace):
    images, labels = load_small_digits()
    sixteenths = (images / (255 / 16)).round().astype(int)
    model = digitlab.cnn(
        write_rows(Path("optdigits.csv"), build_table_rows(sixteenths[:500], labels[:500])), **TINY_NETWORK
    ).model
    for rescaled in (sixteenths / 16, images):
        pd.testing.assert_frame_equal(model.predict(sixteenths), model.predict(rescaled))
    with pytest.raises(MlflowException, match="expects 0 to 16"):
        model.predict(-sixteenths)


def test_the_champion_is_served_over_http(model, expected, photographs):
    port = find_free_port()
    command = [BIN / "mlflow", "models", "serve", "-m", "models:/digitlab-sample@champion", "--env-manager", "local"]
    with Path("serve.log").open("w") as log, start_process([*command, "-h", "127.0.0.1", "-p", port], stdout=log):
        wait_until(lambda: is_listening(port))
        url, csv_headers = f"http://127.0.0.1:{port}/invocations", {"Content-Type": "text/csv"}
        valid_requests = [
            {"json": {"inputs": FLAT.tolist()}},
            {"json": {"instances": (IMAGES / 255).tolist()}},
            {"json": {"dataframe_split": TABLE.to_dict("split")}},
            {"json": {"dataframe_records": TABLE[sorted(TABLE)].to_dict("records")}},
            {"data": TABLE.to_csv(index=False), "headers": csv_headers},
        ]
        for request in valid_requests:
            predictions = requests.post(url, timeout=60, **request).json()["predictions"]
            pd.testing.assert_frame_equal(pd.DataFrame(predictions), expected)
        encoded_images = [base64.b64encode(path.read_bytes()).decode() for path in photographs]
        command_predictions = digitlab.predict(photographs).table.drop(columns="image").astype({"label": int})
        for request in (
            {"json": {"inputs": encoded_images}},
            {"json": {"inputs": {"image": encoded_images}}},
            {"json": {"instances": [{"image": f"data:image/jpeg;base64,{encoded}"} for encoded in encoded_images]}},
            {"json": {"dataframe_records": [{"id": "a", "file": encoded} for encoded in encoded_images]}},
            {"data": "\n".join(["image", *encoded_images]), "headers": csv_headers},
        ):
            pd.testing.assert_frame_equal(
                pd.DataFrame(requests.post(url, timeout=60, **request).json()["predictions"]), command_predictions
            )
        invalid_requests = {
            "file paths and URLs are not accepted": {"json": {"inputs": [str(photographs[0].resolve())]}},
            "image 2 cannot be read": {"json": {"inputs": [encoded_images[0], encoded_images[1][:400]]}},
            "rows of 784 pixels": {"json": {"inputs": [[0] * 100]}},
            "pixel values range from 0 to 300": {"json": {"inputs": [[0] * 783 + [300]]}},
            "must be numbers": {"json": {"inputs": [["text"] * 784]}},
            "missing or not a finite": {"json": {"inputs": [[0] * 783 + [None]]}},
            "add a header row": {"data": TABLE.to_csv(index=False, header=False), "headers": csv_headers},
        }
        for message, request in invalid_requests.items():
            response = requests.post(url, timeout=60, **request)
            assert (response.status_code, message in response.json()["message"]) == (400, True), response.text


def simulate_photograph(image, rng):
    """Enlarged, inverted, dimmed, unevenly lit, off-center and noisy."""
    size = int(rng.integers(90, 200))
    foreground = Image.new("L", (400, 300))
    foreground.paste(
        Image.fromarray(image).resize((size, size), Image.Resampling.BICUBIC),
        tuple(rng.integers(0, (400 - size, 300 - size))),
    )
    illumination = np.linspace(rng.uniform(90, 200), rng.uniform(90, 200), 400)
    return Image.fromarray(
        (illumination * (1 - 0.7 * np.asarray(foreground) / 255) + rng.normal(0, 3, (300, 400)))
        .clip(0, 255)
        .astype(np.uint8)
    )


@pytest.fixture(scope="module")
def photographs(shared_workspace):
    Path("scans").mkdir()
    for row, image in enumerate(IMAGES):
        simulate_photograph(image, np.random.default_rng(row)).save(f"scans/{row}.jpg", quality=70)
    return [Path(f"scans/{row}.jpg") for row in range(8)]


def test_photographs_get_the_labels_of_their_clean_digits(model, expected, photographs):
    table = digitlab.predict("scans").table
    assert np.mean(table["label"] == expected["label"]) >= 0.96
    assert table["familiar"].mean() >= 0.96
    contents = [path.read_bytes() for path in photographs]
    for model_input in (contents, pd.DataFrame({"image": contents}), list(map(Image.open, photographs)), contents[0]):
        predictions = model.predict(model_input)
        np.testing.assert_allclose(
            predictions["confidence"], table["confidence"][: len(predictions)].astype(float), atol=1e-6
        )


def test_an_oversized_image_is_rejected_from_its_header(model):
    Image.new("1", (9000, 9000)).save(file := io.BytesIO(), "PNG")
    with pytest.raises(MlflowException, match="image 1 is 9000x9000, over the limit of 64,000,000 pixels"):
        model.predict(file.getvalue()[:100])


def test_a_prediction_does_not_depend_on_other_rows_in_the_batch(model, expected):
    overshot = FLAT[0] / 255
    overshot[overshot.argmax()] = 1.01
    rows = [overshot, FLAT[1], FLAT[2] / 255, 255 - FLAT[3], (FLAT[4] > 127).astype(int), FLAT[5] / 255 / 255]
    batched = model.predict(pd.DataFrame(rows))
    unbatched = pd.concat([model.predict(row) for row in rows], ignore_index=True)
    pd.testing.assert_frame_equal(batched, unbatched, atol=1e-5)
    assert batched["label"][:5].tolist() == expected["label"][:5].tolist()


def test_the_familiar_column_is_false_for_out_of_distribution_images(model):
    rng = np.random.default_rng(0)
    rows_of_digits = [
        Image.fromarray(255 - np.pad(np.hstack(digit_row), 9)) for digit_row in IMAGES.reshape(25, 4, 28, 28)
    ]
    ood_inputs = {
        "blank": np.zeros((1, 28, 28)),
        "white": np.full((1, 28, 28), 255),
        "noise": rng.integers(0, 256, (50, 28, 28)),
        "specks": 255 * (rng.random((50, 28, 28)) < 0.15),
        "divided twice": IMAGES / 255 / 255,
        "a sixteenth": IMAGES // 16,
        "rows of digits": rows_of_digits,
        "photographs": load_small_photographs(50, (28, 28))[0],
    }
    assert {name for name, images in ood_inputs.items() if model.predict(images)["familiar"].any()} == set()
    assert model.predict(load_mnist_digits()["test"][0])["familiar"].mean() >= 0.99


def test_predict_evaluate_and_submit_count_out_of_distribution_images(model, capsys):
    images = np.concatenate([IMAGES[:20], np.random.default_rng(0).integers(0, 256, (3, 28, 28), np.uint8)])
    assert digitlab.predict(images).metrics["predict/unfamiliar"] == 3
    assert digitlab.evaluate({"test": (images, LABELS[:23])}).metrics["evaluate/test_unfamiliar"] == 3
    assert digitlab.submit({"test": images}).metrics["submit/unfamiliar"] == 3
    assert capsys.readouterr().out.count("3 of the 23 ") == 3


def test_common_image_encodings_and_layouts_get_the_correct_label(model):
    enlarged = Image.fromarray(SEVEN).resize((280, 280), Image.Resampling.BICUBIC)
    enlarged.save("light on dark.png")
    Image.fromarray(SEVEN).save("as trained.png")
    Image.fromarray(np.asarray(enlarged).astype(np.uint16) * 257).save("16 bit.png")
    for name, color in (("black", 0), ("white", 255)):
        Image.merge("LA", [Image.new("L", enlarged.size, color), enlarged]).save(f"{name} on transparent.png")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    enlarged.rotate(90).convert("RGB").save("rotated.jpg", exif=exif)
    ImageDraw.Draw(page := Image.new("RGB", (1600, 1200), "ivory")).line(
        [(500, 300), (900, 290), (620, 950)], "navy", 7
    )
    boxed = Image.fromarray(255 - np.pad(enlarged, 60))
    ImageDraw.Draw(boxed).rectangle((50, 40, 350, 360), outline=0, width=5)
    boxed.rotate(2, fillcolor=255).save("in a box.png")
    page.putpixel((50, 50), 0)
    page.save("fine pen.png")
    Image.new("L", (50, 50), 255).save("blank.png")
    Image.fromarray(np.random.default_rng(0).normal(np.linspace(120, 180, 400), 5, (300, 400)).astype(np.uint8)).save(
        "blank paper.jpg"
    )
    table = digitlab.predict([*Path().glob("*.png"), *Path().glob("*.jpg")], figure="out/inputs.png").table
    assert dict(zip(table["image"], table["label"], strict=True)) == {
        name: "(blank)" if "blank" in name else 7 for name in table["image"]
    }
    assert len(table) == 10
    assert Image.open("out/inputs.png").height > 1000


def test_the_command_mixes_image_files_and_tables_and_keeps_names_as_text(model, expected, tmp_path):
    Image.fromarray(SEVEN).save("=cmd().bmp")
    write_rows(Path("table.csv"), build_table_rows(IMAGES[:3] / 255, ids=["a", "b", "c"]))
    result = run_command("predict", "=cmd().bmp", "table.csv", "--output", tmp_path / "labels.csv")
    written = pd.read_csv(tmp_path / "labels.csv")
    assert "Model: models:/digitlab-sample/1" in result.stdout
    assert written["image"].tolist() == ["'=cmd().bmp", "table.csv:a", "table.csv:b", "table.csv:c"]
    assert written["label"].tolist() == [7, *expected["label"][:3]]


def test_a_damaged_image_is_named_in_the_error_and_nothing_is_written(model, tmp_path):
    (tmp_path / "truncated.png").write_bytes(b"\x89PNG\r\n\x1a\n and no more")
    with pytest.raises(digitlab.DigitlabError, match=r"truncated\.png: cannot be read as an image"):
        digitlab.predict(tmp_path, output=tmp_path / "labels.csv")
    assert not (tmp_path / "labels.csv").exists()
