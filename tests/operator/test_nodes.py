import pytest

from draftline_operator.plan.nodes import REQUIRED, Nodes, NodeType
from draftline_operator.spec import Worker
from tests.operator.world import PRODUCT, node

INSTANCE = "node.kubernetes.io/instance-type"
GPU_TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
NODES = [
    node("a", "H100", 8, {"zone": "east", "cores": "96", INSTANCE: "p5"}, [GPU_TAINT]),
    node(
        "b", "L4", 1, {"zone": "west", "cores": "8"}, [{"key": "node.kubernetes.io/not-ready", "effect": "NoExecute"}]
    ),
    node("c", "A100", 2, taints=[{"key": "sku", "value": "gpu", "effect": "NoSchedule"}]),
    node("d", "A100-MIG-INVALID"),
    node("e", labels={INSTANCE: "m7i"}),
    node("f", taints=[{"key": "spot", "effect": "PreferNoSchedule"}]),
]


def affinity(*terms):
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": list(terms)}}}


def rule(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}


def worker(**fields):
    return Worker.model_validate({"gpus": 1, "gpuResource": "nvidia.com/gpu"} | fields)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"H100", "L4"}),
        ({"gpus": 0}, {"L4", "m7i", "amd64"}),
        ({"gpus": 2}, {"H100"}),
        ({"gpuResource": "amd.com/gpu"}, set()),
        ({"tolerations": [{"key": "sku", "value": "gpu"}]}, {"H100", "L4", "A100"}),
        ({"tolerations": [{"key": "sku", "value": "cpu"}]}, {"H100", "L4"}),
        ({"tolerations": [{"key": "sku", "operator": "Exists", "effect": "NoExecute"}]}, {"H100", "L4"}),
        ({"tolerations": [{"operator": "Exists"}]}, {"H100", "L4", "A100"}),
        ({"nodeSelector": {"zone": "west"}}, {"L4"}),
        ({"resources": {"limits": {"memory": "33Gi"}}}, set()),
        ({"resources": {"limits": {"cpu": 9}, "requests": {"cpu": "7500m"}}}, {"H100", "L4"}),
        ({"affinity": affinity(rule(PRODUCT, "In", "L4"))}, {"L4"}),
        ({"affinity": affinity(rule(PRODUCT, "NotIn", "L4"))}, {"H100"}),
        ({"affinity": affinity(rule(INSTANCE, "Exists"))}, {"H100"}),
        ({"affinity": affinity(rule(INSTANCE, "DoesNotExist"))}, {"L4"}),
        ({"affinity": affinity(rule("cores", "Gt", "10"))}, {"H100"}),
        ({"affinity": affinity(rule("cores", "Lt", "10"), rule("zone", "In", "east"))}, {"H100", "L4"}),
        ({"affinity": affinity(rule("zone", "Gt", "1"), {})}, set()),
        ({"affinity": affinity({"matchFields": rule("metadata.name", "In", "b")["matchExpressions"]})}, {"L4"}),
    ],
)
def test_a_worker_gets_the_types_that_could_hold_it(fields, expected):
    assert {kind.value for kind in Nodes(NODES).types_for(worker(**fields))} == expected


def test_a_label_of_the_users_own_comes_first():
    assert Nodes(NODES, ["zone"]).types_for(worker()) == [NodeType("zone", "east"), NodeType("zone", "west")]


def test_the_requirements_of_a_type_select_no_other():
    nodes = Nodes(NODES)
    anywhere = {"gpus": 0, "tolerations": [{"operator": "Exists"}]}
    kinds = nodes.types_for(worker(**anywhere))

    assert len(kinds) == 5
    for kind in kinds:
        pinned = worker(**anywhere, affinity=affinity({"matchExpressions": nodes.requirements(kind)}))
        assert nodes.types_for(pinned) == [kind]
