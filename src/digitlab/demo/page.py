"""The demo page's layout and event handlers. Class and file names go only to components that render plain text."""

from pathlib import Path
from typing import Any

import gradio as gr
import numpy as np
from PIL import Image

from digitlab.demo.classification import classify_file
from digitlab.errors import DigitlabError
from digitlab.tracking.loading import LoadedModel

_CANVAS_SIDE_LENGTH = 400
_BRUSH_RADIUS = 14  # about the stroke width of MNIST, for a character that fills the canvas
_PREVIEW_SIDE_LENGTH = 224
_MAX_VISIBLE_CLASSES = 10
_DISTRIBUTION_MESSAGES = {
    True: "In distribution: the image is like the training images.",
    False: "Out of distribution: the image is unlike the training images, so do not trust the prediction.",
    None: "This model has no out-of-distribution detector.",
}

type Outputs = tuple[str, dict[str, float] | None, Image.Image | None]  # the message, probabilities and model input


def build_page(model: LoadedModel) -> gr.Blocks:
    def classify_upload(path: str | None) -> Outputs:
        return _build_outputs(model, Path(path)) if path else ("", None, None)

    def classify_drawing(drawing: dict[str, Any] | None) -> Outputs:
        if not drawing or not drawing["composite"] or _is_uniform(drawing["composite"]):
            return "The canvas is blank: draw on it first.", None, None
        return _build_outputs(model, Path(drawing["composite"]))

    with gr.Blocks(title="digitlab demo", analytics_enabled=False) as page:
        gr.Textbox(model.uri, label="Model", interactive=False)
        with gr.Row():
            with gr.Column():
                canvas = gr.ImageEditor(
                    _create_background(),
                    label="Draw",
                    type="filepath",
                    format="png",
                    image_mode="RGB",
                    sources=(),
                    transforms=(),
                    buttons=[],
                    layers=False,
                    canvas_size=(_CANVAS_SIDE_LENGTH, _CANVAS_SIDE_LENGTH),
                    brush=gr.Brush(default_size=_BRUSH_RADIUS, colors=["#000000"]),
                    height=_CANVAS_SIDE_LENGTH,
                    elem_id="canvas",
                )
                button = gr.Button("Classify the drawing", variant="primary")
                # `gr.Image` would decode and convert the file, which is the Preprocessor's task.
                upload = gr.File(label="Or upload an image", height=160, elem_id="upload")
            with gr.Column():
                message = gr.Textbox(label="Result", lines=2, interactive=False)
                preview = gr.Image(label="Preprocessed input", format="png", buttons=[], height=300, elem_id="preview")
                probabilities = gr.Label(
                    label="Probabilities",
                    num_top_classes=_MAX_VISIBLE_CLASSES,
                    show_heading=False,
                    elem_id="probabilities",
                )
        canvas.clear(_create_background, None, canvas)
        outputs = [message, probabilities, preview]
        # One queue for both handlers, because the console allows one progress bar at a time.
        button.click(classify_drawing, canvas, outputs, concurrency_id="model")
        upload.change(classify_upload, upload, outputs, concurrency_id="model")
    return page


def _create_background() -> Image.Image:
    """Without one, the editor does not select the brush, and a dark theme hides black strokes."""
    return Image.new("RGB", (_CANVAS_SIDE_LENGTH, _CANVAS_SIDE_LENGTH), "white")


def _is_uniform(path: str) -> bool:
    with Image.open(path) as image:
        return image.getcolors(maxcolors=1) is not None


def _build_outputs(model: LoadedModel, path: Path) -> Outputs:
    try:
        prediction = classify_file(model, path)
    except DigitlabError as error:
        return f"{path.name}: {error}", None, None
    headline = f"{prediction.label}, with confidence {prediction.probabilities[prediction.label]:.4f}"
    message = f"{headline}\n{_DISTRIBUTION_MESSAGES[prediction.is_in_distribution]}"
    return message, prediction.probabilities, _enlarge_image(prediction.model_input)


def _enlarge_image(pixels: np.ndarray) -> Image.Image:
    """Repeats each pixel, because a browser would blur them."""
    factor = max(1, _PREVIEW_SIDE_LENGTH // max(pixels.shape[:2]))
    return Image.fromarray(pixels.repeat(factor, 0).repeat(factor, 1))
