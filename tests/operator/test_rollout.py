import pytest

from draftline_operator.objects import REVISION, label_of
from draftline_operator.plan.rollout import PATIENCE_S
from tests.operator.world import COMMIT, NO_GPU_FREE, OTHER_COMMIT, World, container, node


def serving(num_lanes, **spec):
    return World(nodes=[node("gpu", "H100")], lanes=[{"gpus": 1, "minReplicas": num_lanes}], **spec).run_all()


def gateway_commit(world):
    return next(arg for arg in container(world.one("Deployment", "gateway"))["args"] if "--revision" in arg)[11:]


def drain(world, component, revision_of):
    for pod in world.all("Pod", component):
        if label_of(pod, REVISION) == label_of(revision_of, REVISION):
            world.delete(pod)
    return world.settle()


def wait_out(world):
    return world.settle(PATIENCE_S)


def answer(world, commit):
    ended = {"exitCode": 0, "message": commit}
    world.add_pod(world.one("Job", "resolver"), phase="Succeeded", containerStatuses=[{"state": {"terminated": ended}}])
    return world.settle()


def test_a_branch_is_resolved_once_and_every_pod_gets_the_commit():
    world = World(revision=None)
    assert (world.all("Deployment"), world.state("Ready")) == ([], ("False", "Resolving"))

    answer(world, COMMIT).change(image="draftline:2")
    assert world.all("Job", "resolver") == []
    workloads = world.all("Deployment") + world.all("Job")
    assert [f"--revision={COMMIT}" in container(workload)["args"] for workload in workloads] == [True] * 5


def test_a_target_that_cannot_be_found_says_why_and_the_old_one_serves_on():
    world = serving(1).finish_all()
    before = str(world.all("Deployment") + world.all("ConfigMap"))

    world.change(target="org/typo", revision=None)
    ended = {"exitCode": 1, "message": "draftline: error: Model 'org/typo' is not on the hub."}
    status = {"name": "resolver", "restartCount": 3, "lastState": {"terminated": ended}}
    world.add_pod(world.one("Job", "resolver"), containerStatuses=[status])
    assert str(world.settle().all("Deployment") + world.all("ConfigMap")) == before
    assert (world.state("Ready"), world.state("Stalled")) == (("True", "Serving"), ("True", "Crashing"))
    assert world.condition("Stalled")["message"].endswith("failed: Model 'org/typo' is not on the hub.")


def test_a_resolver_that_ended_without_an_answer_is_replaced():
    world = World(revision="v2")
    job = world.one("Job")

    job["status"] = {"conditions": [{"type": "Complete", "status": "True"}]}
    assert world.settle().one("Job")["metadata"]["uid"] != job["metadata"]["uid"]


def test_new_lanes_start_then_gateways_then_lanes_then_drafters_stop():
    world = serving(4).change(revision=OTHER_COMMIT)
    old, new = world.all("Deployment", "lane")
    old_drafters = world.all("Deployment", "drafter")[0]

    assert gateway_commit(world.run(new, ready=1, loading=3)) == COMMIT
    assert (world.state("Ready"), world.state("Reconciling")) == (("True", "Serving"), ("True", "RollingOut"))
    assert gateway_commit(world.run(new, ready=2, loading=2)) == OTHER_COMMIT

    world.run(world.one("Deployment", "gateway"))
    assert old in world.settle(1000).all("Deployment")
    assert old not in drain(world, "gateway", old).all("Deployment")
    assert old_drafters in world.all("Deployment")
    assert old_drafters not in drain(world, "lane", old).all("Deployment")
    assert world.run_all().state("Reconciling") == ("False", "UpToDate")


def test_a_revision_that_never_starts_takes_nothing_down_and_can_be_undone():
    world = serving(2).change(revision=OTHER_COMMIT)
    old, new = world.all("Deployment", "lane")

    world.run(new, ready=0, loading=2).settle(10_000)
    assert (gateway_commit(world), old["spec"]["replicas"]) == (COMMIT, 2)
    assert world.change(revision=COMMIT).all("Deployment", "lane") == [old]


def test_with_every_gpu_taken_half_of_the_old_lanes_make_way_one_at_a_time():
    world = serving(4).change(revision=OTHER_COMMIT)
    old, new = world.all("Deployment", "lane")

    world.run(new, ready=0, pending=4)
    for num_left in (3, 2):
        assert old["spec"]["replicas"] == num_left + 1
        wait_out(wait_out(wait_out(world)))
        assert old["spec"]["replicas"] == num_left
        world.run(old).run(new, ready=0, loading=4 - num_left, pending=num_left)
    wait_out(wait_out(world))
    assert (old["spec"]["replicas"], gateway_commit(world)) == (2, COMMIT)
    assert gateway_commit(world.run(new, ready=2, pending=2)) == OTHER_COMMIT


def test_on_a_single_gpu_the_gateways_change_over_before_the_last_lane_goes():
    world = serving(1).change(revision=OTHER_COMMIT)
    old, new = world.all("Deployment", "lane")

    assert gateway_commit(wait_out(world.run(new, ready=0, pending=1))) == OTHER_COMMIT
    assert old["spec"]["replicas"] == 1
    assert drain(world, "gateway", old).all("Deployment", "lane") == [new]


def test_no_old_lane_makes_way_for_one_that_no_node_could_hold():
    world = serving(2).change(revision=OTHER_COMMIT, engine="vllm", lanes=[{"gpus": 8, "minReplicas": 2}])
    old, new = world.all("Deployment", "lane")

    wait_out(wait_out(world.run(new, ready=0, pending=2)))
    assert (gateway_commit(world), old["spec"]["replicas"]) == (COMMIT, 2)


@pytest.mark.parametrize(
    ("num_running", "reason", "expected"),
    [(4, "", 0), (4, NO_GPU_FREE, 1), (2, NO_GPU_FREE, 3), (4, 'persistentvolumeclaim "typo" not found', 0)],
)
def test_within_a_revision_an_old_pod_goes_first_only_if_there_is_no_room(num_running, reason, expected):
    world = serving(4)
    lanes = world.one("Deployment", "lane")

    def gaps():
        return world.settle().one("Deployment", "lane")["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"]

    world.run(lanes, ready=num_running, pending=4 - num_running).change(image="draftline:2")
    world.add_pod(lanes, reason)
    lanes["status"] |= {"replicas": 5, "updatedReplicas": 1}
    assert gaps() == expected
    world.delete(world.pods_of(lanes)[0])
    assert gaps() == expected
    lanes["status"] |= {"replicas": 4, "updatedReplicas": 4}
    assert gaps() == 0


def test_a_renamed_group_serves_until_its_successor_does():
    world = World().run_all().change(lanes=[{"name": "renamed"}])
    _, new = world.all("Deployment", "lane")

    assert world.state("Ready") == ("True", "Serving")
    assert world.run(new).all("Deployment", "lane") == [new]
