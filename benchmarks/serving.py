"""Inference latency and throughput: the logged model, its PyTorch network, and `mlflow models serve`."""

import base64
import contextlib
import io
import socket
import subprocess
import timeit

import numpy as np
import psutil
import requests
import torch
from PIL import Image
from requests.adapters import HTTPAdapter, Retry

import digitlab
from benchmarks.commands import BIN, get_environment
from benchmarks.training import print_heading, print_row, read_mnist


def measure_median_seconds(predict, images, repeats):
    return np.median(timeit.repeat(lambda: predict(images), number=1, repeat=repeats))


def measure_serving(data):
    with contextlib.redirect_stdout(io.StringIO()):
        result, images = digitlab.cnn(data, epochs=0.1), read_mnist(data)[1][0]
    network = digitlab.load_networks(result.model_uri)[0].to(memory_format=torch.channels_last)
    Image.fromarray(255 - images[0]).resize((400, 400)).save(file := io.BytesIO(), "JPEG")

    @torch.inference_mode()
    def predict_with_torch(batch):
        return torch.cat([network(chunk[:, None] / 255) for chunk in torch.from_numpy(batch).split(256)]).softmax(1)

    print_heading("`default` network", "One image", "10,000 images", "One JPEG of 400x400")

    def measure_predictor(name, predict, image_file=None):
        single_seconds = measure_median_seconds(predict, images[:1], 200)
        batch_seconds = measure_median_seconds(predict, images, 3)
        jpeg_latency = f"{1000 * measure_median_seconds(predict, [image_file], 50):.1f} ms" if image_file else ""
        print_row(name, f"{1000 * single_seconds:.2f} ms", f"{len(images) / batch_seconds:,.0f} images/s", jpeg_latency)

    measure_predictor("logged model", result.model.predict, file.getvalue())
    measure_predictor("PyTorch, fp32", predict_with_torch)
    # Last, because server start-up would disturb the other timings.
    with serve_model(result.model_uri) as predict_over_http:
        measure_predictor("served, as JSON", predict_over_http, base64.b64encode(file.getvalue()).decode())


@contextlib.contextmanager
def serve_model(model_uri):
    """Yields a function that posts images to `mlflow models serve`, on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    address = ["-h", "127.0.0.1", "-p", str(port)]
    command = [BIN / "mlflow", "models", "serve", "-m", model_uri, "--env-manager", "local", *address]
    server = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=get_environment())
    try:
        with requests.Session() as session:
            session.mount("http://", HTTPAdapter(max_retries=Retry(connect=60, backoff_factor=0.5, backoff_max=1)))
            url = f"http://127.0.0.1:{port}/invocations"

            def post_images(images):
                inputs = images if isinstance(images, list) else images.reshape(len(images), -1).tolist()
                session.post(url, json={"inputs": inputs}).raise_for_status()

            yield post_images
    finally:
        for process in [*server.children(recursive=True), server]:
            process.terminate()
