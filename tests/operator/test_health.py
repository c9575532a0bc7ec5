import pytest

from tests.operator.world import World


def crashed(count, **ended):
    return {"name": "verifier", "restartCount": count, "lastState": {"terminated": {"exitCode": 1, **ended}}}


def waiting(reason, message=""):
    return {"name": "verifier", "image": "no:such", "state": {"waiting": {"reason": reason, "message": message}}}


def test_ready_needs_a_gateway_and_a_lane_but_no_drafter_or_table():
    world = World()

    assert world.run(world.one("Deployment", "gateway")).state("Ready") == ("False", "Starting")
    assert world.run(world.one("Deployment", "lane")).state("Ready") == ("True", "Serving")
    assert world.state("Reconciling") == ("True", "Starting")
    assert world.run_all().state("Reconciling") == ("False", "UpToDate")
    assert [event.reason for event in world.events] == ["Starting", "Serving", "UpToDate"]


def test_time_alone_changes_nothing():
    world = World().run_all().finish_all()
    before = world.num_writes

    assert world.settle(10_000).num_writes == before


@pytest.mark.parametrize(
    ("status", "stalled", "words"),
    [
        (crashed(1, message="log\ndraftline: error: No such dtype.\nmore"), "False", "failed: No such dtype."),
        (crashed(3, message="Traceback\nValueError: odd\n"), "True", "failed: ValueError: odd."),
        (crashed(3), "True", "exited with code 1"),
        (crashed(3, reason="OOMKilled"), "True", "Raise resources.limits.memory"),
        (waiting("ErrImagePull"), "True", "can't pull no:such"),
        (waiting("CreateContainerConfigError", 'secret "hub" not found'), "True", 'secret "hub" not found'),
    ],
)
def test_a_pod_in_trouble_is_named_with_the_cause(status, stalled, words):
    world = World()

    pod = world.add_pod(world.one("Deployment", "lane"), containerStatuses=[status])
    message = world.settle().condition("Ready")["message"]
    assert words in message
    assert pod["metadata"]["name"] in message
    assert world.condition("Stalled")["status"] == stalled
    assert world.events[-1].is_warning == (stalled == "True")


def test_a_container_that_has_recovered_is_no_trouble():
    world = World().run_all()

    world.all("Pod", "lane")[0]["status"]["containerStatuses"] = [crashed(9) | {"ready": True}]
    assert world.settle().state("Stalled") == ("False", "Healthy")


def test_the_policy_shown_is_the_one_that_lanes_report():
    world = World(policy="off")

    for policy in ("off", "adaptive", "off"):
        world.queue.lanes.add().selector.policy = policy
    assert world.settle().model["status"]["policy"] == "adaptive,off"
