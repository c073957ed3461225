"""ai.onnx.ml against ONNX Runtime: single nodes, and models that skl2onnx writes."""

import time

import numpy as np
import onnx
import pytest
import skl2onnx
import support
from cold_support import ML, assert_close, assert_matches_ort, node, strings
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import compose, ensemble, feature_extraction, impute, linear_model, preprocessing, svm, tree
from sklearn.pipeline import make_pipeline
from support import normal

import tercet

X, WORDS, IDS = normal(40, 3), strings([["a", "b"], ["?", "c"]]), np.array([[1, 5], [-7, 2]])
HOLES = np.where(X > 1, np.nan, X.round())
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")
tensor = onnx.numpy_helper.from_array


def ml(op_type, *inputs, **options):
    return node(f"{ML}.{op_type}", *inputs, **options)


def values(count, seed=0):
    return normal(count, seed=seed).tolist()


def stumps(op_type, x, mode="BRANCH_LEQ", **options):
    """A tree of one branch, whose ids are out of order, and a tree that is only a leaf."""
    kind = "class" if op_type == "TreeEnsembleClassifier" else "target"
    attributes = {
        "nodes_treeids": [0, 0, 0, 1],
        "nodes_nodeids": [0, 2, 1, 0],
        "nodes_modes": [mode, "LEAF", "LEAF", "LEAF"],
        "nodes_featureids": [2, 0, 0, 0],
        "nodes_values": [0.0] * 4,
        "nodes_truenodeids": [2, 0, 0, 0],
        "nodes_falsenodeids": [1, 0, 0, 0],
        f"{kind}_treeids": [0, 0, 0, 1],
        f"{kind}_nodeids": [2, 2, 1, 0],
        f"{kind}_ids": [0, 1, 1, 0],
        f"{kind}_weights": [0.7, 0.2, 0.6, 0.1],
    }
    return ml(op_type, x, outputs=1 + (kind == "class"), **attributes | options)


def set_trees(x, **options):
    attributes = {
        "tree_roots": [0, 2],
        "nodes_featureids": [0, 1, 2],
        "nodes_modes": tensor(np.array([6, 1, 6], np.uint8)),
        "nodes_splits": tensor(np.zeros(3, x.dtype)),
        "membership_values": tensor(np.array([-1, 0, np.nan, 1, np.nan], x.dtype)),
        "nodes_missing_value_tracks_true": [1, 0, 0],
        "nodes_truenodeids": [1, 1, 3],
        "nodes_trueleafs": [0, 1, 1],
        "nodes_falsenodeids": [0, 2, 4],
        "nodes_falseleafs": [1, 1, 1],
        "leaf_targetids": [0, 1, 0, 0, 1],
        "leaf_weights": tensor(normal(5, dtype=x.dtype)),
        "n_targets": 2,
    }
    return ml("TreeEnsemble", x, opset=5, **attributes | options)


CASES = [
    *(ml("ArrayFeatureExtractor", x, np.array([[1], [0], [1]])) for x in (X, X[0], WORDS, normal(2, 3, 4))),
    ml("Binarizer", X, threshold=0.3),
    *(ml("Scaler", x, offset=values(n), scale=values(n, 1)) for x, n in ((X, 3), (X[0], 3), (IDS, 1))),
    ml("Imputer", HOLES, imputed_value_floats=values(3), replaced_value_float=np.nan),
    ml("Imputer", IDS, imputed_value_int64s=[9], replaced_value_int64=5),
    *(ml("Normalizer", x, norm=norm) for norm in ("MAX", "L1", "L2") for x in (X.round(), IDS[1])),
    ml("FeatureVectorizer", X, X, inputdimensions=[2, 5]),
    *(ml("LabelEncoder", x, opset=1, classes_strings=["c", "a"]) for x in (WORDS, IDS)),
    ml("LabelEncoder", HOLES, opset=4, keys_floats=[np.nan, 0.0], values_strings=["nan", "zero"]),
    ml("LabelEncoder", WORDS, keys_strings=["a", "c"], values_floats=[0.5, 2.0], default_float=9.0),
    *(ml("CategoryMapper", x, cats_strings=["a", "c"], cats_int64s=[5, 2]) for x in (WORDS, IDS)),
    ml("OneHotEncoder", WORDS, cats_strings=["c", "a", "b"]),
    *(ml("OneHotEncoder", x, cats_int64s=[1, 0, -1]) for x in (IDS, X)),
    ml("DictVectorizer", {"b": 2.5, "z": 1.0}, string_vocabulary=["a", "b"]),
    ml("DictVectorizer", {3: 0.5}, int64_vocabulary=[3, 1]),
    *(ml("CastMap", {4: 1.5, 1: -2.0}, cast_to=to) for to in ("TO_FLOAT", "TO_INT64", "TO_STRING")),
    *(
        ml("CastMap", {4: 1.5, 1: -2.0}, cast_to=to, map_form="SPARSE", max_map=6)
        for to in ("TO_FLOAT", "TO_STRING")
    ),
    ml("ZipMap", X, classlabels_strings=["a", "b", "c"]),
    ml("ZipMap", X[0], classlabels_int64s=[3, 5, 7]),
    *(
        ml("LinearRegressor", X, targets=2, coefficients=values(6), intercepts=values(2), post_transform=t)
        for t in TRANSFORMS
    ),
    *(
        ml("LinearClassifier", X, outputs=2, coefficients=values(3 * n), intercepts=values(n), **labels)
        for n in (1, 2)
        for labels in ({"classlabels_ints": [4, 9]}, {"classlabels_strings": ["no", "yes"]})
    ),
    ml("SVMRegressor", X, coefficients=values(3), rho=[0.5], kernel_params=[0.0] * 3, one_class=1),
    ml(
        "SVMClassifier",
        X,
        outputs=2,
        coefficients=values(9),
        rho=[0.5],
        kernel_params=[0.0] * 3,
        classlabels_ints=[3, 2, 1],
    ),
    *(
        stumps(
            "TreeEnsembleRegressor",
            HOLES,
            f"BRANCH_{mode}",
            n_targets=2,
            nodes_missing_value_tracks_true=[nan] * 4,
        )
        for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")
        for nan in (0, 1)
    ),
    *(
        stumps("TreeEnsembleRegressor", X, n_targets=2, aggregate_function=f, base_values=values(2))
        for f in ("AVERAGE", "MIN", "MAX")
    ),
    stumps("TreeEnsembleRegressor", X, n_targets=2, post_transform="PROBIT", base_values=[0.1, 0.05]),
    *(
        stumps("TreeEnsembleClassifier", X, classlabels_strings=["a", "b", "c"], post_transform=t)
        for t in TRANSFORMS
    ),
    *(set_trees(HOLES, aggregate_function=f) for f in range(4)),
    *(set_trees(HOLES.astype(float), post_transform=t) for t in (0, 3)),
]

FAULTS = [
    ml("ArrayFeatureExtractor", X, np.array([3])),
    ml("Scaler", X, offset=values(2), scale=values(2)),
    ml("OneHotEncoder", WORDS, cats_strings=["a"], zeros=0),
    ml("ZipMap", X, classlabels_int64s=[1, 2]),
    ml("LinearRegressor", X, coefficients=values(4)),
    ml("LinearClassifier", X, outputs=2, coefficients=values(9), classlabels_ints=[1, 2]),
    ml("SVMRegressor", X, coefficients=values(2), n_supports=2, rho=[0.0]),
    stumps("TreeEnsembleRegressor", X, n_targets=1),
    stumps("TreeEnsembleRegressor", X[:, :2], n_targets=2),
    stumps("TreeEnsembleRegressor", X, n_targets=2, nodes_truenodeids=[0] * 4),
    stumps("TreeEnsembleRegressor", X, n_targets=2, nodes_truenodeids=[7] * 4),
    stumps("TreeEnsembleClassifier", X, classlabels_int64s=[0, 1], opset=5),
    set_trees(X, nodes_falsenodeids=[0, 2, 5]),
]


def name_of(case):
    return case[0].graph.node[0].op_type


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_a_node_matches_onnx_runtime(case):
    assert_matches_ort(*case)


@pytest.mark.parametrize("case", FAULTS, ids=name_of)
def test_a_fault_is_an_error_that_names_the_node(case):
    with pytest.raises(tercet.Error, match="node 'subject'"):
        support.run(*case)


def test_tree_ensemble_numbers_its_transforms_as_the_specification_does():
    """ONNX Runtime swaps SOFTMAX and LOGISTIC."""
    raw, softmax, logistic = (support.run(*set_trees(HOLES, post_transform=t))[0] for t in range(3))
    assert_close(softmax, np.exp(raw) / np.exp(raw).sum(1, keepdims=True))
    assert_close(logistic, 1 / (1 + np.exp(-raw)))


def test_a_target_without_a_vote_gets_its_base_value():
    """ONNX Runtime gives it zero."""
    (scores,) = support.run(*stumps("TreeEnsembleRegressor", X, n_targets=3, base_values=[0.0, 0.0, 2.0]))
    assert (scores[:, 2] == 2).all()


TRAINING, UNSEEN = normal(300, 6), normal(1000, 6, seed=1)
SIGNAL = TRAINING[:, 0] * TRAINING[:, 1] + TRAINING[:, 2]
TARGETS = {
    "binary": np.where(SIGNAL > 0, 7, 3),
    "named": np.array(["low", "mid", "high", "top"])[np.digitize(SIGNAL, [-0.7, 0, 0.7])],
}
CLASSIFIERS = {
    "logistic": lambda: linear_model.LogisticRegression(),
    "tree": lambda: tree.DecisionTreeClassifier(random_state=0),
    "forest": lambda: ensemble.RandomForestClassifier(11, min_samples_leaf=3, random_state=0),
    "boosting": lambda: ensemble.GradientBoostingClassifier(n_estimators=10, random_state=0),
    "svc-probabilities": lambda: svm.SVC(probability=True, random_state=0),
    "svc-poly": lambda: svm.SVC(kernel="poly", coef0=0.5),
    "svc-linear": lambda: svm.LinearSVC(),
}
REGRESSORS = {
    "ridge": lambda: make_pipeline(impute.SimpleImputer(), preprocessing.Normalizer(), linear_model.Ridge()),
    "forest": lambda: ensemble.RandomForestRegressor(10, random_state=0),
    "boosting": lambda: ensemble.GradientBoostingRegressor(n_estimators=10, random_state=0),
    "svr": lambda: svm.SVR(kernel="sigmoid", gamma=0.05),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_an_exported_classifier_matches_onnx_runtime(name, target):
    model = skl2onnx.to_onnx(CLASSIFIERS[name]().fit(TRAINING, TARGETS[target]), TRAINING)
    assert_matches_ort(model, {"X": UNSEEN[:200]})


@pytest.mark.parametrize("name", REGRESSORS)
def test_an_exported_regressor_matches_onnx_runtime(name):
    model = skl2onnx.to_onnx(REGRESSORS[name]().fit(TRAINING, SIGNAL), TRAINING)
    assert_matches_ort(model, {"X": UNSEEN[:200]})
    assert support.run(model, {"X": UNSEEN[:0]})[0].shape == (0, 1)


def test_a_pipeline_of_mixed_columns_matches_onnx_runtime():
    colours = strings(["red", "green", "blue"])[np.arange(300) % 3, None]
    columns = compose.make_column_transformer(
        (preprocessing.StandardScaler(), [0, 1, 2]),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [3]),
    )
    pipeline = make_pipeline(columns, linear_model.LogisticRegression())
    pipeline.fit(np.hstack([TRAINING[:, :3], colours]), TARGETS["named"])
    types = [("x", FloatTensorType([None, 3])), ("colour", StringTensorType([None, 1]))]
    feeds = {"x": UNSEEN[:3, :3], "colour": strings([["blue"], ["mauve"], ["red"]])}
    assert_matches_ort(skl2onnx.to_onnx(pipeline, initial_types=types), feeds)


def test_a_text_pipeline_matches_onnx_runtime():
    texts = [
        "The cat sat on the mat",
        "Dogs chase the cat",
        "Stocks fell on Monday",
        "Stocks rose, bonds fell",
    ]
    vectorizer = feature_extraction.text.TfidfVectorizer(ngram_range=(1, 2))
    pipeline = make_pipeline(vectorizer, linear_model.LogisticRegression()).fit(texts, [0, 0, 1, 1])
    options = {id(vectorizer): {"locale": "C.UTF-8"}}
    model = skl2onnx.to_onnx(pipeline, initial_types=[("X", StringTensorType([None, 1]))], options=options)
    assert_matches_ort(model, {"X": strings([*texts, "THE CAT fell!", "?"])[:, None]})


def test_a_forest_of_100_trees_takes_well_under_a_second_for_1000_rows():
    forest = ensemble.RandomForestClassifier(100, random_state=0).fit(TRAINING, TARGETS["named"])
    session = support.session(skl2onnx.to_onnx(forest, TRAINING, options={"zipmap": False}))
    start = time.thread_time()
    _, probabilities = session.run(None, {"X": UNSEEN})
    assert time.thread_time() - start < 0.5
    np.testing.assert_allclose(probabilities, forest.predict_proba(UNSEEN), atol=1e-6)
