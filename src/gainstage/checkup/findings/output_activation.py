"""The loss is given probabilities, or rectified values, where it expects logits.

`cross_entropy` and `binary_cross_entropy_with_logits` apply their own softmax or sigmoid. After a second one
no prediction can be confident, and the loss cannot fall far. A ReLU there leaves half the logits without a
gradient. `nll_loss` wants log-probabilities, and falls without bound on anything else. `log_softmax` before
`cross_entropy` does no harm, and nor does a wide soft cap.

Pass the last layer's output to the loss as it is.
"""

from gainstage.checkup.evidence import Evidence
from gainstage.checkup.results import Severity
from gainstage.checkup.suspicions import Suspicion
from gainstage.graph import Dropout, Gather, Loss, Move, Node, Pointwise, Softmax

_EXPLAINS = frozenset(["initial-loss", "saturated-units", "dead-units", "vanishing-gradient", "update-ratio"])
_NARROWEST_CAP = 6.0


def find(evidence: Evidence) -> Suspicion | None:
    for criterion, loss in evidence.criteria:
        node = _made(evidence, evidence.graph[criterion.inputs[0]])
        if isinstance(node.op, Softmax) and node.op.log and loss.expects == "log-probabilities":
            node = _made(evidence, evidence.graph[node.inputs[0]])
        elif loss.expects == "log-probabilities":
            if found := _not_logarithms(evidence, criterion, node):
                return found
            continue
        elif loss.expects not in ("class logits", "binary logits"):
            continue
        if squashed := _squashing(node, loss):
            name, severity = squashed
            return Suspicion(
                severity,
                node,
                f"The output passes through {name} before `{criterion.call}`, which expects raw logits.",
                f"Remove the {name} from the model, and apply it only when predicting.",
                explains=_EXPLAINS,
            )
    return None


def _made(evidence: Evidence, node: Node) -> Node:
    while isinstance(node.op, Move | Gather | Dropout):
        node = evidence.graph[node.inputs[0]]
    return node


def _squashing(node: Node, loss: Loss) -> tuple[str, Severity] | None:
    if isinstance(node.op, Softmax) and not (node.op.log and loss.expects != "binary logits"):
        return "softmax", "error"
    if not isinstance(node.op, Pointwise) or node.op.curve.slope is not None:
        return None
    curve = node.op.curve
    if curve.bounded and abs(curve.at(100) - curve.at(-100)) < _NARROWEST_CAP:
        return curve.name, "error"
    if curve.rectifies:
        return curve.name, "error" if abs(curve.at(-12)) < 0.01 else "warning"
    return None


def _not_logarithms(evidence: Evidence, criterion: Node, node: Node) -> Suspicion | None:
    if isinstance(node.op, Softmax):
        given = "probabilities"
    elif (feed := evidence.feed(node)).layer and node.call == feed.layer.node.call:
        given = "raw logits"
    else:
        return None
    return Suspicion(
        "error",
        node,
        f"`{criterion.call}` expects log-probabilities, and is given {given}.",
        "End the model in log_softmax, or pass logits to cross_entropy.",
        explains=_EXPLAINS,
    )
