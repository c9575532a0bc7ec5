import pytest

from draftline_operator.objects import GROUP, label_of
from tests.operator.world import World

GROUPS = [
    {"name": "h100", "minReplicas": 1, "maxReplicas": 2, "targetRequests": 40},
    {"name": "l4", "minReplicas": 0, "maxReplicas": 6, "targetRequests": 10},
]


def lanes(world):
    return {label_of(group, GROUP): group["spec"]["replicas"] for group in world.all("Deployment", "lane")}


def under_load(world, num_requests, after_s=0):
    world.queue.num_unfinished = num_requests
    return lanes(world.settle(after_s))


@pytest.mark.parametrize(
    ("num_requests", "h100", "l4"),
    [(0, 1, 0), (40, 1, 0), (41, 2, 0), (80, 2, 0), (81, 2, 1), (111, 2, 4), (999, 2, 6)],
)
def test_load_fills_the_groups_in_order_and_at_once(num_requests, h100, l4):
    world = World(lanes=GROUPS)

    assert under_load(world, num_requests) == {"h100": h100, "l4": l4}
    assert world.model["spec"]["replicas"] == h100 + l4
    assert world.state("Autoscaling") == ("True", "AtCeiling" if num_requests == 999 else "Active")


def test_lanes_go_only_when_a_whole_window_has_not_needed_them():
    world = World(lanes=[{"maxReplicas": 9, "targetRequests": 1}], autoscaling={"scaleDownSeconds": 100})

    steps = [(5, 0), (3, 1000), (0, 50), (0, 49), (0, 2), (0, 48), (0, 2)]
    assert [under_load(world, *step)["default"] for step in steps] == [5, 5, 5, 5, 3, 3, 1]


def test_a_restarted_operator_waits_a_window_before_it_scales_down():
    world = World(lanes=[{"maxReplicas": 9}], replicas=4)

    assert under_load(world, 0, 299) == {"default": 4}
    assert under_load(world, 0, 2) == {"default": 1}


def test_a_restart_of_the_operator_writes_nothing():
    world = World().run_all()
    before, world.queue = world.num_writes, None

    assert world.settle(5).num_writes == before


def test_a_lowered_ceiling_holds_at_once():
    world = World(lanes=[{"maxReplicas": 9}], replicas=4)

    assert lanes(world.change(lanes=[{"maxReplicas": 2}])) == {"default": 2}


def test_without_redis_the_lanes_stay_and_the_window_starts_again():
    world = World(lanes=[{"maxReplicas": 9}], replicas=4).run_all()
    queue, world.queue, world.redis_error = world.queue, None, "Can't use Redis."

    assert lanes(world.settle(1000)) == {"default": 4}
    assert world.state("Autoscaling") == ("False", "LoadUnknown")
    assert world.state("Ready") == ("False", "RedisUnavailable")
    world.queue, world.redis_error = queue, ""
    assert lanes(world.settle(1)) == {"default": 4}


def test_a_request_wakes_a_model_that_has_no_lanes():
    world = World(lanes=[{"minReplicas": 0}]).settle(301).run_all()

    assert lanes(world) == {"default": 0}
    assert world.one("Deployment", "drafter")["spec"]["replicas"] == 0
    assert world.state("Ready") == ("True", "ScaledToZero")
    assert under_load(world, 100) == {"default": 1}


@pytest.mark.parametrize(("replicas", "h100", "l4"), [(0, 1, 0), (4, 2, 2), (99, 2, 6)])
def test_with_autoscaling_off_the_total_is_anothers_to_set(replicas, h100, l4):
    world = World(lanes=GROUPS, replicas=replicas, autoscaling={"enabled": False})

    assert under_load(world, 50, 1000) == {"h100": h100, "l4": l4}
    assert world.model["spec"]["replicas"] == replicas
    assert ("bounds" in world.condition("Autoscaling")["message"]) == (replicas != 4)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({}, [3]),
        ({"drafters": {"lanesPerDrafter": 1}}, [9]),
        ({"drafters": {"lanesPerDrafter": 1, "maxReplicas": 2}}, [2]),
        ({"drafters": {"maxReplicas": 0}}, []),
        ({"drafts": ["mtp"]}, []),
    ],
)
def test_drafters_are_a_ratio_of_lanes(spec, expected):
    world = World(lanes=[{"minReplicas": 9}], **spec)

    assert [pool["spec"]["replicas"] for pool in world.all("Deployment", "drafter")] == expected
