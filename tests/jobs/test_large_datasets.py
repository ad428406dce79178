"""Jobs on a dataset that counts as too large for memory give the results of one in memory."""

import numpy as np
import pytest
from harness import TINY_NETWORK
from PIL import Image
from sample_data import load_small_digits

import digitlab
from digitlab.data import image_view


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_jobs_train_and_score_on_memory_mapped_images(workspace, monkeypatch):
    for index, (pixels, label) in enumerate(zip(*(array[:700] for array in load_small_digits()), strict=True)):
        path = workspace / "data" / ("train" if index < 500 else "test") / str(label) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    options = {"size": 12, "threads": 1, **TINY_NETWORK}
    expected = digitlab.cnn(**options).metrics
    expected_knn_accuracy = digitlab.baseline(model="knn", size=12).metrics["test_accuracy"]
    monkeypatch.setattr(image_view, "MAX_IN_MEMORY_BYTES", 2000)
    result = digitlab.cnn(**options)
    names = "val_log_loss", "test_log_loss", "test_accuracy"
    assert [result.metrics[name] for name in names] == [expected[name] for name in names]
    assert digitlab.evaluate(model=result.run_id).metrics["test_accuracy"] == expected["test_accuracy"]
    assert len(digitlab.predict("data/test", model=result.run_id, review_count=5).table) == 200
    unlabeled = load_small_digits()[0][700:900]
    assert digitlab.cnn(unlabeled=unlabeled, **options).metrics["val_accuracy"] > 0.5
    assert digitlab.distill(model=result.run_id, unlabeled=unlabeled, **TINY_NETWORK).metrics["val_accuracy"] > 0.5
    assert digitlab.baseline(model="knn", size=12, seed=1).metrics["test_accuracy"] == pytest.approx(
        expected_knn_accuracy, abs=0.02
    )
    assert np.isfinite(digitlab.cnn(folds=2, workers=2, **options).metrics["test_log_loss"])
    assert digitlab.explore().table["images"].sum() == 700
