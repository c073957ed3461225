"""Tree ensembles. Every row walks every tree at once, one level to a step."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from tercet.errors import require
from tercet.graph.nodes import schema_of
from tercet.ops.cold.adapter import ML, cold, once_per_node
from tercet.ops.cold.ml_scores import as_rows, both_classes, class_labels, floats, post_transform, transformed
from tercet.ops.definition import Call

# In the order of TreeEnsemble's numbers for them.
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER")
_COMPARISONS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)
_MEMBER = _MODES.index("BRANCH_MEMBER")
# Rows are taken in batches of about this many votes, which bounds memory and stays in cache.
_BATCH_VOTES = 1 << 17


@dataclass
class Forest:
    """A place in a tree is a branch's position, or ~position for a leaf."""

    roots: np.ndarray
    # For each branch.
    features: np.ndarray
    thresholds: np.ndarray
    modes: np.ndarray
    nan_is_true: np.ndarray
    children: np.ndarray  # [branch, 2]: where false leads, and where true does
    # For each leaf, its votes. Those that only pad a row go to the target after the last.
    targets: np.ndarray
    weights: np.ndarray
    target_count: int
    # branch + 1j * value for each member of each branch's set, so that one lookup tests them all.
    members: np.ndarray = field(default_factory=lambda: np.empty(0, complex))

    def __post_init__(self) -> None:
        self._used_modes = np.unique(self.modes).tolist()
        self._features_needed = self.features.max(initial=-1) + 1
        require(self.features.min(initial=0) >= 0, "a feature is negative")
        require(self.roots.size and self.target_count > 0, "it needs a tree and a target")
        level = self.roots
        for _ in range(len(self.features) + 1):
            require(((-len(self.targets) <= level) & (level < len(self.features))).all(), "a node is missing")
            level = np.unique(self.children[level[level >= 0]])
            if not level.size:
                break
        require(not level.size, "a tree has a cycle")

    def scores(self, x: np.ndarray, aggregate: str) -> np.ndarray:
        rows = as_rows(x).astype(np.float64 if x.dtype == np.float64 else np.float32, copy=False)
        require(rows.shape[1] >= self._features_needed, f"it needs {self._features_needed} features")
        size = max(_BATCH_VOTES // (len(self.roots) * self.targets.shape[1]), 1)
        batches = np.split(rows, range(size, len(rows), size))
        return np.vstack([self._tally(self._leaves(batch), aggregate) for batch in batches])

    def _leaves(self, rows: np.ndarray) -> np.ndarray:
        trees, values = len(self.roots), rows.reshape(-1)
        places = np.tile(self.roots, len(rows))
        walking = np.flatnonzero(places >= 0)
        while walking.size:
            branches = places[walking]
            tested = values[walking // trees * rows.shape[1] + self.features[branches]]
            places[walking] = reached = self.children.take(2 * branches + self._holds(branches, tested))
            walking = walking[reached >= 0]
        return ~places.reshape(len(rows), trees)

    def _holds(self, branches: np.ndarray, values: np.ndarray) -> np.ndarray:
        holds = self.nan_is_true[branches] & np.isnan(values)
        thresholds, modes = self.thresholds[branches].astype(values.dtype), self.modes[branches]
        for mode in self._used_modes:
            if mode == _MEMBER:
                holds |= np.isin(_pairs(branches, values), self.members)
            else:
                holds |= (modes == mode) & _COMPARISONS[mode](values, thresholds)
        return holds

    def _tally(self, leaves: np.ndarray, aggregate: str) -> np.ndarray:
        shape = (len(leaves), self.target_count + 1)
        cells = (np.arange(shape[0])[:, None, None] * shape[1] + self.targets[leaves]).reshape(-1)
        weights, totals = self.weights[leaves].reshape(-1), np.zeros(shape[0] * shape[1])
        if aggregate in ("MIN", "MAX"):
            totals[cells] = weights
        {"MIN": np.minimum, "MAX": np.maximum}.get(aggregate, np.add).at(totals, cells, weights)
        return totals.reshape(shape)[:, :-1] / (len(self.roots) if aggregate == "AVERAGE" else 1)


def _pairs(branches: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.stack([branches, values], 1, dtype=np.float64).view(complex)[:, 0]


def _columns(call: Call, count: int, *names: str) -> list[np.ndarray]:
    for name in names:
        require(len(call.get(name, ())) == count, f"{name} must have {count} values")
    return [np.array(call.get(name, ()), np.int64) for name in names]


def _nan_is_true(call: Call, count: int) -> np.ndarray:
    name = "nodes_missing_value_tracks_true"
    return _columns(call, count, name)[0] != 0 if call.get(name) else np.zeros(count, bool)


def _check_targets(targets: np.ndarray, count: int) -> None:
    require(((targets >= 0) & (targets < count)).all(), f"a leaf's target is not one of the {count}")


@once_per_node
def _forest_by_position(call: Call) -> Forest:
    thresholds, weights = floats(call, "nodes_splits"), floats(call, "leaf_weights")
    features, modes = _columns(call, len(thresholds), "nodes_featureids", "nodes_modes")
    require(((modes >= 0) & (modes < len(_MODES))).all(), "a node's mode is unknown")
    children = []
    for side in ("false", "true"):
        ids, is_leaf = _columns(call, len(thresholds), f"nodes_{side}nodeids", f"nodes_{side}leafs")
        require((ids >= 0).all(), "a node is missing")
        children.append(np.where(is_leaf, ~ids, ids))
    roots, (targets,) = np.array(call["tree_roots"], np.int64), _columns(call, len(weights), "leaf_targetids")
    require((roots >= 0).all(), "a node is missing")
    target_count = call.get("n_targets", targets.max(initial=0) + 1)
    _check_targets(targets, target_count)
    listed, owners = floats(call, "membership_values"), np.flatnonzero(modes == _MEMBER)
    ends = np.isnan(listed)
    sets = np.cumsum(ends)[~ends]
    require(sets.max(initial=-1) < len(owners) <= ends.sum() + 1, "membership_values must have a set a node")
    return Forest(
        roots=roots,
        features=features,
        thresholds=thresholds,
        modes=modes,
        nan_is_true=_nan_is_true(call, len(modes)),
        children=np.stack(children, 1),
        targets=targets[:, None],
        weights=weights[:, None],
        target_count=target_count,
        members=_pairs(owners[sets], listed[~ends]),
    )


@once_per_node
def _forest_by_id(call: Call) -> Forest:
    """The older encoding lists branches and leaves together, each named by its tree and its own id."""
    names, thresholds = call.get("nodes_modes", ()), floats(call, "nodes_values")
    require(set(names) <= {*_MODES[:_MEMBER], "LEAF"}, "a node's mode is unknown")
    require(len(thresholds) == len(names), f"nodes_values must have {len(names)} values")
    trees, ids, features = _columns(call, len(names), "nodes_treeids", "nodes_nodeids", "nodes_featureids")
    modes = np.array([-1 if name == "LEAF" else _MODES.index(name) for name in names], np.int8)
    is_branch = modes >= 0
    places = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch, dtype=np.int64))
    place_of = dict(zip(zip(trees.tolist(), ids.tolist()), places.tolist()))
    require(len(place_of) == len(names), "two nodes of a tree have the same id")

    def find(trees: np.ndarray, ids: np.ndarray) -> np.ndarray:
        found = [place_of.get(key) for key in zip(trees.tolist(), ids.tolist())]
        require(None not in found, "a node is missing")
        return np.array(found, np.int64)

    sides = _columns(call, len(names), "nodes_falsenodeids", "nodes_truenodeids")
    is_classifier = call.op_type == "TreeEnsembleClassifier"
    kind, count = (
        ("class", len(class_labels(call))) if is_classifier else ("target", call.get("n_targets", 1))
    )
    weights = floats(call, f"{kind}_weights")
    *voters, targets = _columns(call, len(weights), f"{kind}_treeids", f"{kind}_nodeids", f"{kind}_ids")
    _check_targets(targets, count)
    slots = _vote_slots(~find(*voters), names.count("LEAF"))
    return Forest(
        roots=places[np.unique(trees, return_index=True)[1]],
        features=features[is_branch],
        thresholds=thresholds[is_branch],
        modes=modes[is_branch],
        nan_is_true=_nan_is_true(call, len(names))[is_branch],
        children=np.stack([find(trees[is_branch], side[is_branch]) for side in sides], 1),
        targets=np.append(targets, count)[slots],
        weights=np.append(weights, 0)[slots],
        target_count=count,
    )


def _vote_slots(leaves: np.ndarray, leaf_count: int) -> np.ndarray:
    """A row for each leaf with the positions of its votes, padded with -1. Branches' votes never count."""
    order = np.argsort(leaves, kind="stable")
    order = order[leaves[order] >= 0]
    ranks = np.arange(len(order)) - leaves[order].searchsorted(leaves[order])
    slots = np.full((leaf_count, ranks.max(initial=0) + 1), -1)
    slots[leaves[order], ranks] = order
    return slots


def _with_base(call: Call, scores: np.ndarray) -> np.ndarray:
    base = floats(call, "base_values")
    require(base.size in (0, scores.shape[1]), f"base_values must have {scores.shape[1]} values")
    return scores + base if base.size else scores


def _refuses_deprecated(node: ir.Node) -> str | None:
    schema = schema_of(node)
    return "ai.onnx.ml 5 replaced it with TreeEnsemble" if schema and schema.deprecated else None


@cold(f"{ML}.TreeEnsemble")
def tree_ensemble(call: Call, x: np.ndarray) -> np.ndarray:
    aggregate = _AGGREGATES[call.choice("aggregate_function", *range(len(_AGGREGATES)))]
    return transformed(call, _forest_by_position(call).scores(x, aggregate))


@cold(f"{ML}.TreeEnsembleRegressor", refuses=_refuses_deprecated)
def tree_ensemble_regressor(call: Call, x: np.ndarray) -> np.ndarray:
    scores = _forest_by_id(call).scores(x, call.choice("aggregate_function", *_AGGREGATES))
    return transformed(call, _with_base(call, scores))


@once_per_node
def _votes_for_one_class(call: Call) -> bool:
    return len(set(call.get("class_ids", ()))) == 1


@cold(f"{ML}.TreeEnsembleClassifier", refuses=_refuses_deprecated)
def tree_ensemble_classifier(call: Call, x: np.ndarray) -> tuple:
    forest, labels = _forest_by_id(call), class_labels(call)
    scores = forest.scores(x, "SUM")
    if len(labels) != 2 or not _votes_for_one_class(call):
        scores = _with_base(call, scores)
        return labels[scores.argmax(1)], transformed(call, scores)
    # Converters give a binary model one score. It is the second class's, whichever class they name.
    score = scores.sum(1, keepdims=True) + floats(call, "base_values")[-1:].sum()
    is_probability = post_transform(call) in ("NONE", "PROBIT") and forest.weights.min() >= 0
    is_second = score[:, 0].astype(np.float32) > (0.5 if is_probability else 0)
    return labels[is_second.astype(int)], both_classes(call, score, is_probability)
