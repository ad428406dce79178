"""ONNX export of a fitted scikit-learn KNN, SVM or random forest."""

import itertools

import numpy as np
from onnx import TensorProto, compose, helper
from scipy.sparse import csr_array, vstack
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

from digitlab.data.shape import Shape
from digitlab.inference.onnx_graph import GraphBuilder
from digitlab.models.sklearn_fitting import FittedBaseline
from digitlab.models.sparse_forest import SparseForestClassifier, SparseTree

_VOTE_EPSILON = 1e-3  # vote fractions can be exactly 0, which would make the log loss infinite
_SVM_LOGIT_SCALE = 3.0  # maps a margin of 1 to about 99%; temperature scaling calibrates it later
_MAX_VALUES_PER_IMAGE = 2**16  # in one intermediate tensor, which is 32 MB for a batch of 128
_MAX_MARGINS_PER_BATCH = 2**23
_MAX_SPARSE_WIDTH = 32


def export_baseline(fitted: FittedBaseline, shape: Shape, polarity: str | None = None, balance: bool = False) -> bytes:
    estimator, projection = fitted.estimator, fitted.projection
    graph = GraphBuilder(shape, polarity)
    class_count = len(estimator.classes_)
    x = graph.scaled_rows
    if projection:
        x = graph.op("Gemm", x, *projection)
    if isinstance(estimator, SVC):
        add_svm = _add_svm if class_count**2 <= _MAX_VALUES_PER_IMAGE else _add_batched_svm
        return graph.finish(add_svm(graph, x, estimator), class_count)
    if isinstance(estimator, SparseForestClassifier):
        vote_fractions = _add_forest(graph, x, estimator.trees_, class_count)
    elif isinstance(estimator, RandomForestClassifier):
        vote_fractions = _add_forest(graph, x, [*map(SparseTree.from_estimator, estimator.estimators_)], class_count)
    else:
        vote_fractions = _add_knn(graph, x, estimator, fitted.features, fitted.labels)
    if balance:
        weighted = graph.op("Div", vote_fractions, np.bincount(fitted.labels).astype(float))
        vote_fractions = graph.op("Div", weighted, graph.op("ReduceSum", weighted, [1]))
    return graph.finish(
        graph.op("Add", graph.op("Mul", vote_fractions, 1 - _VOTE_EPSILON), _VOTE_EPSILON / class_count), class_count
    )


def _add_knn(graph: GraphBuilder, x: str, knn: KNeighborsClassifier, features: np.ndarray, labels: np.ndarray) -> str:
    # |x - f|^2 - |x|^2. The omitted term is the same for every f, and is added back for the nearest neighbors only.
    partial_distances = graph.op("Gemm", x, -2 * features.T, (features**2).sum(1))
    nearest_distances, neighbor_indices = graph.add_multi_output_op(
        "TopK", 2, partial_distances, [knn.n_neighbors], largest=0
    )
    votes = graph.op("Gather", np.eye(len(knn.classes_)), graph.op("Gather", labels, neighbor_indices))
    if knn.weights == "distance":
        squared_distances = graph.op(
            "Max", graph.op("Add", nearest_distances, graph.op("ReduceSumSquare", x, [1])), 1e-6
        )
        votes = graph.op("Div", votes, graph.op("Unsqueeze", graph.op("Sqrt", squared_distances), [2]))
    totals = graph.op("ReduceSum", votes, [1], keepdims=0)
    return graph.op("Div", totals, graph.op("ReduceSum", totals, [1]))


def _add_svm(graph: GraphBuilder, x: str, svm: SVC) -> str:
    """A class's logit is its minimum one-vs-one margin, so a class that wins every pairwise comparison ranks first."""
    class_count = len(svm.classes_)
    gamma = float(svm.gamma)
    # scikit-learn flips libsvm's signs when there are two classes.
    sign = -1 if class_count == 2 else 1
    input_norm = graph.op("Mul", graph.op("ReduceSumSquare", x, [1]), gamma)
    class_contributions = []
    for index, rows in enumerate(np.split(np.arange(len(svm.support_)), np.cumsum(svm.n_support_)[:-1])):
        vectors = svm.support_vectors_[rows]
        exponent = graph.op("Gemm", x, 2 * gamma * vectors.T, -gamma * (vectors**2).sum(1))
        kernel = graph.op("Exp", graph.op("Sub", exponent, input_norm))
        coefficients = np.insert(np.abs(svm.dual_coef_[:, rows]), index, 0, axis=0)
        class_contributions.append(graph.op("Unsqueeze", graph.op("MatMul", kernel, coefficients.T), [1]))
    contributions = graph.op("Concat", *class_contributions, axis=1)
    intercepts = np.diag(np.full(class_count, 1e9))
    for (first, second), intercept in zip(itertools.combinations(range(class_count), 2), svm.intercept_, strict=True):
        intercepts[first, second], intercepts[second, first] = sign * intercept, -sign * intercept
    margins = graph.op(
        "Add", graph.op("Sub", contributions, graph.op("Transpose", contributions, perm=[0, 2, 1])), intercepts
    )
    return graph.op(
        "Softmax", graph.op("Mul", graph.op("ReduceMin", margins, [2], keepdims=0), _SVM_LOGIT_SCALE), axis=1
    )


def _add_batched_svm(graph: GraphBuilder, x: str, svm: SVC) -> str:
    """Each image has `class_count`**2 margins, so a `Scan` over small batches bounds the memory for any input size."""
    class_count, feature_count = len(svm.classes_), svm.support_vectors_.shape[1]
    batch_size = max(1, _MAX_MARGINS_PER_BATCH // class_count**2)
    body = GraphBuilder(graph.shape)
    output = _add_svm(body, "features", svm)
    subgraph = helper.make_graph(
        body.nodes,
        "svm",
        [helper.make_tensor_value_info("features", TensorProto.FLOAT, [batch_size, feature_count])],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, [batch_size, class_count])],
        body.constants,
    )
    compose.add_prefix_graph(subgraph, "svm_", inplace=True)  # its names must differ from the outer graph's
    row_count = graph.op("Shape", x, end=1)
    padding = graph.op("Mod", graph.op("Neg", row_count), [batch_size])
    padded = graph.op("Pad", x, graph.op("Concat", [0, 0], padding, [0], axis=0))
    batches = graph.op("Reshape", padded, [-1, batch_size, feature_count])
    probabilities = graph.op("Scan", batches, body=subgraph, num_scan_inputs=1)
    return graph.op("Slice", graph.op("Reshape", probabilities, [-1, class_count]), [0], row_count, [0])


def _add_forest(graph: GraphBuilder, x: str, trees: list[SparseTree], class_count: int) -> str:
    """The mean of the trees' leaf probabilities.

    A `TreeEnsemble` leaf adds one weight to one output. A pure leaf adds its vote to its class. An impure leaf writes
    its row number in its tree's table of probabilities to that tree's own output. Row 0 of each table is all zeros.
    """
    columns: dict[str, list[np.ndarray]] = {}
    roots = []
    split_count = 0
    impure_leaves: list[csr_array] = []
    leaf_targets, leaf_weights = list(range(class_count)), [1 / len(trees)] * class_count
    for tree in trees:
        is_leaf = tree.children_left < 0
        # Splits are numbered across the forest, pure leaves by their class, and impure leaves after the classes.
        node_ids = split_count + np.cumsum(~is_leaf) - 1
        node_ids[is_leaf] = tree.probabilities.indices[tree.probabilities.indptr[:-1][is_leaf]]
        if len(impure_nodes := np.flatnonzero(np.diff(tree.probabilities.indptr) > 1)):
            node_ids[impure_nodes] = len(leaf_targets) + np.arange(len(impure_nodes))
            leaf_targets += [class_count + len(impure_leaves)] * len(impure_nodes)
            leaf_weights += range(1, len(impure_nodes) + 1)
            impure_leaves.append(vstack([csr_array((1, class_count)), tree.probabilities[impure_nodes]]))
        nodes = (
            np.flatnonzero(~is_leaf) if len(is_leaf) > 1 else np.zeros(1, int)
        )  # a single leaf becomes a dummy split
        left, right = tree.children_left[nodes].clip(0), tree.children_right[nodes].clip(0)
        for name, values in {
            "nodes_featureids": tree.feature[nodes].clip(0),
            "nodes_splits": tree.threshold[nodes],
            "nodes_truenodeids": node_ids[left],
            "nodes_trueleafs": is_leaf[left],
            "nodes_falsenodeids": node_ids[right],
            "nodes_falseleafs": is_leaf[right],
        }.items():
            columns.setdefault(name, []).append(values)
        roots.append(split_count)
        split_count += len(nodes)
    outputs = graph.op(
        "TreeEnsemble",
        x,
        domain="ai.onnx.ml",
        n_targets=class_count + len(impure_leaves),
        tree_roots=roots,
        nodes_splits=_round_down_to_float32(np.concatenate(columns.pop("nodes_splits"))),
        nodes_modes=np.zeros(split_count, np.uint8),
        leaf_targetids=leaf_targets,
        leaf_weights=np.array(leaf_weights, np.float32),
        **{name: np.concatenate(arrays).astype(int).tolist() for name, arrays in columns.items()},
    )
    if not impure_leaves:
        return outputs
    votes, table_rows = graph.add_multi_output_op("Split", 2, outputs, [class_count, len(impure_leaves)], axis=1)
    offsets = np.cumsum([0, *(leaves.shape[0] for leaves in impure_leaves[:-1])])
    table_rows = graph.op("Add", graph.op("Cast", table_rows, to=TensorProto.INT64), offsets)
    return _add_table_rows(graph, votes, table_rows, len(offsets), vstack(impure_leaves, format="csr") / len(trees))


def _round_down_to_float32(thresholds: np.ndarray) -> np.ndarray:
    """scikit-learn compares float32 features with float64 thresholds. Rounding one up can move a feature across it."""
    rounded = thresholds.astype(np.float32)
    return np.where(rounded > thresholds, np.nextafter(rounded, np.float32(-np.inf)), rounded)


def _add_table_rows(graph: GraphBuilder, totals: str, table_rows: str, tree_count: int, table: csr_array) -> str:
    """Adds the rows of `table` that `table_rows` (images, `tree_count`) selects to `totals`. Row 0 is all zeros.

    With many classes, most leaves have a few nonzero probabilities and some have hundreds. The former are stored as
    `width` (class, probability) pairs, and only the latter as dense rows.
    """
    class_count, nonzero_counts = table.shape[1], np.diff(table.indptr)

    def count_stored_values(width: int) -> int:
        return int(np.where(nonzero_counts <= width, 2 * width, class_count).sum())

    width = min(range(min(class_count // 2, _MAX_SPARSE_WIDTH) + 1), key=count_stored_values)
    is_dense = nonzero_counts > width

    def add_constant(values: np.ndarray, dtype: type) -> str:
        return graph.op("Constant", value=values.astype(dtype))

    def select_rows(is_stored: np.ndarray) -> tuple[csr_array, str]:
        """The stored rows after a row of zeros, and `table_rows` as indices of those."""
        indices = add_constant(np.cumsum(is_stored) * is_stored, np.int32)
        return table[np.append(0, np.flatnonzero(is_stored))], graph.op("Gather", indices, table_rows)

    def split_by_tree(indices: str, values_per_tree: int) -> list[str]:
        batch_size = max(1, _MAX_VALUES_PER_IMAGE // values_per_tree)
        return [
            graph.op("Slice", indices, [start], [start + batch_size], [1]) for start in range(0, tree_count, batch_size)
        ]

    if is_dense.any():
        rows, indices = select_rows(is_dense)
        probabilities = add_constant(rows.toarray(), np.float32)
        for batch in split_by_tree(indices, class_count):
            totals = graph.op(
                "Add", totals, graph.op("ReduceSum", graph.op("Gather", probabilities, batch), [1], keepdims=0)
            )
    if width:
        rows, indices = select_rows(~is_dense & (nonzero_counts > 0))
        is_filled = np.arange(width) < np.diff(rows.indptr)[:, None]
        classes, values = np.zeros((2, *is_filled.shape))
        classes[is_filled], values[is_filled] = rows.indices, rows.data
        constants = add_constant(classes, np.int32), add_constant(values, np.float32)
        for batch in split_by_tree(indices, width):
            pairs = (graph.op("Flatten", graph.op("Gather", constant, batch)) for constant in constants)
            totals = graph.op("ScatterElements", totals, *pairs, axis=1, reduction="add")
    return totals
