"""Grid search and fitting of the scikit-learn baselines, on training rows only."""

import time
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from joblib import parallel_config
from scipy.ndimage import gaussian_filter1d
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from digitlab.config.baseline_recipe import BaselineRecipe
from digitlab.data.image_view import Images, ImageView, iterate_batches, select_images
from digitlab.data.shape import Shape
from digitlab.models.sparse_forest import SparseForestClassifier, estimate_tree_bytes

type Estimator = KNeighborsClassifier | SVC | RandomForestClassifier | SparseForestClassifier
Projection = tuple[np.ndarray, np.ndarray]  # features = pixels @ matrix + offset
GRID_FOLDS = 3
_MAX_COVARIANCE_PIXELS = 2048  # above this, PCA is fitted by SVD on `_PCA_ROW_COUNT` rows
_PCA_ROW_COUNT = 5000
_MAX_DENSE_FOREST_BYTES = 2**29
# An SVM, and each tree while it is fitted, holds a few float64 for each row and class. `max_rows=0` lifts this limit.
_MAX_ROWS_TIMES_CLASSES = 25_000_000
_MAX_PIXEL_FEATURES = 2**29  # in all rows, for a model without PCA. `max_rows=0` lifts this limit too.
_MAX_PCA_SAMPLE_VALUES = 2**27  # of images that are too large for memory


@dataclass(frozen=True)
class FittedBaseline:
    estimator: Estimator
    projection: Projection | None
    features: np.ndarray  # of the rows that the estimator was fitted on
    labels: np.ndarray
    grid: pd.DataFrame
    best_params: dict[str, Any]
    seconds: float


def fit_baseline(
    model: str,
    recipe: BaselineRecipe,
    images: Images,
    labels: np.ndarray,
    grid_folds: np.ndarray,
    seed: int,
    threads: int,
    balance: bool = False,
) -> FittedBaseline:
    """`grid_folds` is each row's cross-validation fold in the grid search."""
    start_time = time.perf_counter()
    class_count = len(np.unique(labels))
    components = recipe.forest_components if model == "forest" else recipe.components
    max_rows = recipe.max_rows or len(labels)
    row_limit = min(
        len(labels) if model == "knn" else _MAX_ROWS_TIMES_CLASSES // class_count,
        len(labels) if components else _MAX_PIXEL_FEATURES // images[0].size,
    )
    is_memory_limited = recipe.max_rows > 0 and min(max_rows, len(labels)) > row_limit
    if is_memory_limited:
        max_rows = row_limit
    rows = _sample_stratified(labels, max_rows, seed)
    labels, grid_folds = labels[rows], grid_folds[rows]
    # Uses threads, because the fits release the GIL and a process takes longer to start than a fit.
    # The threads race to reset the warning filters, which drops the caller's filters and emits spurious warnings.
    with threadpool_limits(threads), parallel_config("threading", n_jobs=threads), warnings.catch_warnings(record=True):
        features, projection = _compute_features(select_images([images], rows), components, recipe.blur)
        sample = _sample_stratified(labels, recipe.grid_rows, seed)
        folds = grid_folds[sample]
        if any(len(np.unique(labels[sample][folds != fold])) < 2 for fold in np.unique(folds)):
            folds = np.arange(len(sample)) % GRID_FOLDS
        estimator, grid = _build_estimator_and_grid(
            model, recipe, features, class_count, len(folds) - int(np.bincount(folds).max()), seed
        )
        if balance and model == "svm":  # KNN and forest vote fractions are reweighted in the ONNX graph
            estimator.set_params(class_weight="balanced")
        scoring = "recall_macro" if balance else None
        search = GridSearchCV(
            estimator, grid, scoring=scoring, cv=PredefinedSplit(folds), refit=False, error_score="raise"
        )
        with threadpool_limits(1):  # KNN fits on several threads would race to set and restore this limit
            search.fit(features[sample], labels[sample])
        estimator.set_params(**search.best_params_).fit(features, labels)
    seconds = time.perf_counter() - start_time
    results = search.cv_results_
    table = pd.DataFrame(results["params"]).assign(
        accuracy=results["mean_test_score"], spread=results["std_test_score"], seconds=results["mean_fit_time"]
    )
    best_params = search.best_params_ | ({"max_rows": max_rows} if is_memory_limited else {})
    return FittedBaseline(estimator, projection, features, labels, table, best_params, seconds)


def _sample_stratified(labels: np.ndarray, sample_size: int, seed: int) -> np.ndarray:
    """The indices of a stratified sample of about `sample_size` rows that includes every class."""
    if sample_size >= len(labels):
        return np.arange(len(labels))
    rng = np.random.default_rng(seed)
    rows_by_class = [rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    return np.sort(
        np.concatenate([rows[: max(GRID_FOLDS, len(rows) * sample_size // len(labels))] for rows in rows_by_class])
    )


def _compute_features(images: Images, components: float, blur: float) -> tuple[np.ndarray, Projection | None]:
    """Without `components`, the features are the pixels."""

    def flatten_images(batch: Images) -> np.ndarray:
        return np.asarray(batch).reshape(len(batch), -1) / np.float32(255)

    if not components:
        return flatten_images(images), None
    is_large = isinstance(images, ImageView)
    sample = flatten_images(images[: max(2, _MAX_PCA_SAMPLE_VALUES // images[0].size)] if is_large else images)
    matrix, offset = _fit_projection(sample, components, blur, Shape.from_images(images))
    batches = map(flatten_images, iterate_batches(images)) if is_large else [sample]
    return np.concatenate([batch @ matrix + offset for batch in batches]), (matrix, offset)


def _fit_projection(pixels: np.ndarray, components: float, blur: float, shape: Shape) -> Projection:
    """Fits PCA. Gaussian blur is linear, so it is folded into the projection matrix."""
    n_components = components if components < 1 else min(int(components), *pixels.shape)
    if pixels.shape[1] <= _MAX_COVARIANCE_PIXELS:
        pca = PCA(n_components, svd_solver="covariance_eigh").fit(pixels)
    else:
        solver = "full" if components < 1 else "randomized"
        pca = PCA(n_components, svd_solver=solver, random_state=0).fit(pixels[:_PCA_ROW_COUNT])
    axes = pca.components_.reshape(-1, *shape.axes)
    if blur:
        for axis in (1, 2):
            axes = gaussian_filter1d(axes, blur * axes.shape[axis], axis, mode="constant")
    matrix = axes.reshape(len(axes), -1).T
    return matrix, -pca.mean_ @ matrix


def _build_estimator_and_grid(
    model: str, recipe: BaselineRecipe, features: np.ndarray, class_count: int, min_train_rows: int, seed: int
) -> tuple[Estimator, dict[str, list[Any]]]:
    grid = recipe.get_grid(model)
    if model == "knn":
        neighbors = sorted({min(neighbor_count, min_train_rows) for neighbor_count in grid["neighbors"]})
        return KNeighborsClassifier(weights=recipe.votes, algorithm="brute"), {"n_neighbors": neighbors}
    if model == "forest":
        depths = [depth or None for depth in grid["depths"]]
        is_large = max(grid["trees"]) * estimate_tree_bytes(len(features), class_count) > _MAX_DENSE_FOREST_BYTES
        forest = (SparseForestClassifier if is_large else RandomForestClassifier)(random_state=seed)
        return forest, {"n_estimators": list(grid["trees"]), "max_depth": depths}
    auto_gamma = 1 / features.shape[1]
    named_gammas = {"auto": auto_gamma, "scale": auto_gamma / (float(features.var()) or 1)}
    gammas = [named_gammas.get(gamma) or float(gamma) * named_gammas["scale"] for gamma in grid["svm_gamma"]]
    return SVC(cache_size=500), {"C": list(grid["svm_c"]), "gamma": gammas}
