"""`--unlabeled`: semi-supervised models are ordinary models, and never see their validation rows."""

import numpy as np
import pytest
from harness import TINY_NETWORK, get_model_directory
from PIL import Image
from sample_data import build_table_rows, load_small_digits, write_rows

import digitlab
from digitlab.config.options import Cnn
from digitlab.execution.session import open_session

pytestmark = pytest.mark.usefixtures("undrawn")

IMAGES, LABELS = load_small_digits()
DATA = {"train": (IMAGES[:300], LABELS[:300]), "test": (IMAGES[1500:], LABELS[1500:])}
POOL = IMAGES[300:900]


def read_unlabeled(unlabeled, data=DATA):
    with open_session(Cnn(data=data, unlabeled=unlabeled)) as session:
        return session.dataset.unlabeled


def test_semi_supervised_model_is_promoted_and_marked_only_on_its_unlabeled_images(workspace):
    trained = digitlab.cnn(DATA, unlabeled=POOL, **TINY_NETWORK)
    assert "test_adapted" not in trained.metrics
    assert digitlab.promote(DATA, model=trained.run_id).promoted
    assert "test_adapted" in digitlab.evaluate({"test": (POOL, LABELS[300:900])}).metrics
    derived = digitlab.cnn(DATA, init=trained.run_id, epochs=1, threads=1)
    assert len(np.load(get_model_directory(derived.model_uri) / "artifacts/parts/unlabeled_hashes.npy")) == len(POOL)


def test_test_images_among_the_unlabeled_mark_the_model_as_adapted(workspace):
    trained = digitlab.cnn(DATA, unlabeled=IMAGES[1200:], **TINY_NETWORK)
    assert trained.metrics["test_adapted"] == 1
    assert not digitlab.promote(DATA, model=trained.run_id).promoted


def test_dataset_rows_repeated_rows_and_stray_test_images_are_dropped(workspace):
    unlabeled = read_unlabeled(np.concatenate([IMAGES[:900], POOL[:50], IMAGES[1500:1502]]))
    np.testing.assert_array_equal(unlabeled.hashes, read_unlabeled(POOL).hashes)
    with pytest.raises(digitlab.DigitlabError, match="unlabeled: would have no effect, because every image"):
        read_unlabeled(IMAGES[:300])


def test_every_file_layout_gives_the_same_images_whatever_its_labels(workspace):
    images = POOL[:40]
    for index, image in enumerate(images):
        for path in (workspace / "flat" / f"{index}.png", workspace / "nested" / f"day{index % 2}" / f"{index}.png"):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)
    np.save("pool.npy", images)
    write_rows(workspace / "pool.csv", build_table_rows(images))
    write_rows(workspace / "labeled.csv", build_table_rows(images, ["x", "y"] * 20))
    expected = read_unlabeled(images)
    for location in ("flat", "nested", "pool.npy", "pool.csv", "labeled.csv"):
        np.testing.assert_array_equal(read_unlabeled(location).images, expected.images, err_msg=location)


@pytest.mark.slow
def test_refit_keeps_the_unlabeled_images_or_asks_for_them(workspace):
    np.save("pool.npy", POOL)
    member = digitlab.cnn(DATA, unlabeled="pool.npy", **TINY_NETWORK)
    refit = digitlab.ensemble(DATA, runs=[member.run_id], refit=True, threads=1)
    assert len(np.load(get_model_directory(refit.model_uri) / "artifacts/parts/unlabeled_hashes.npy")) == len(POOL)
    (workspace / "pool.npy").unlink()
    with pytest.raises(digitlab.DigitlabError, match="pass them again with --unlabeled"):
        digitlab.ensemble(DATA, runs=[member.run_id], refit=True, threads=1)
