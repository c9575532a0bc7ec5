"""Which cost tables a model needs, which may go, and the files that its selectors get."""

from collections import Counter
from dataclasses import dataclass
from pathlib import PurePosixPath

from draftline.errors import DraftlineError
from draftline_operator.objects import (
    API_VERSION,
    COMPONENT,
    TABLE,
    Object,
    child_name,
    compact,
    condition_of,
    dig,
    digest,
    label_of,
    labels,
    name_of,
    owned,
)
from draftline_operator.plan import measuring, pods, results
from draftline_operator.plan.conditions import Condition, with_conditions
from draftline_operator.plan.measuring import Need
from draftline_operator.plan.nodes import NodeType
from draftline_operator.plan.state import Event, Observed, Plan, Revision
from draftline_operator.spec import Worker

_MAX_CONFIG_BYTES = 1_000_000  # a ConfigMap holds 1 MiB
_SPEED_VARIABLES = ("OMP_NUM_THREADS", "DRAFTLINE_KERNELS")
# What a table may be doing, from what most needs telling to what least does.
_URGENCY = ("Invalid", "JobFailed", "NoRoom", "Measuring", "Queued")


@dataclass(frozen=True)
class Profile:
    files: dict[str, str]
    condition: Condition


def plan_profiling(observed: Observed, revision: Revision | None, is_rolling: bool, plan: Plan) -> Profile:
    live = {name_of(table): table for table in observed.tables}
    supplied = {name: _check_supplied(table) for name, table in live.items() if "tables" in table["spec"]}
    states = dict(supplied)
    needs: dict[str, Need] = {}
    if revision:
        recipes = {_recipe(observed, revision, *worker) for worker in _workers(observed)}
        covered = {_place(live[name]) for name, (status, _) in supplied.items() if _is_for(status, revision)}
        needs = _needs(observed, revision, covered)
        for name, need in needs.items():
            if observed.spec.profiling.enabled:
                plan.objects.append(_table(observed, name, need))
            if name in live:
                states[name] = measuring.advance(observed, live[name], need, plan)
        unmeasured = {(need.role, need.node_type) for name, need in needs.items() if not _has_result(live.get(name))}
        for name in live.keys() - states.keys():
            table, place = live[name], _place(live[name])
            # A pool that has shrunk to nothing may come back, and a stale table is better than none.
            is_current = table["spec"]["recipe"] in recipes and place not in covered
            if not _has_result(table) or not (is_current or is_rolling or place in unmeasured):
                plan.obsolete.append(live.pop(name))
            else:
                why = "No node has this type now." if is_current else "It stays until its successor takes over."
                states[name] = table["status"], Condition("Ready", True, "Idle" if is_current else "Stale", why)
        plan.obsolete += [
            job
            for job in observed.jobs
            if label_of(job, COMPONENT) == "profiler" and label_of(job, TABLE) not in needs.keys() & live.keys()
        ]

    files: dict[str, str] = {}
    users = _count_users(observed)
    for name, table in sorted(live.items(), key=lambda item: (item[0] not in needs | supplied, item[0])):
        status, ready = states.get(name) or (table.get("status", {}), None)
        if text := results.usable_file(status.get("tables", "")):
            if sum(map(len, files.values())) + len(text) <= _MAX_CONFIG_BYTES:
                files[f"{name}.json"] = text
            elif ready:
                ready = Condition("Ready", False, "Invalid", "The model's tables exceed 1 MB together. Delete some.")
                states[name] = status, ready
        if ready:
            status = status if users is None else status | {"lanes": users[f"{name}.json"]}
            plan.table_statuses[name] = with_conditions(status, table, [ready], observed.now)
    return Profile(files, _summary(observed, revision, needs, states))


def table_events(table: Object, status: Object) -> list[Event]:
    old, new = condition_of(table, "Ready"), status["conditions"][0]
    if old.get("reason") == new["reason"] or new["reason"] in ("Queued", "Idle", "Stale"):
        return []
    return [Event(new["reason"], f"Cost table {name_of(table)}: {new['message']}", new["reason"] in _URGENCY[:3])]


def orphan_status(table: Object, now: float) -> Object:
    message = f"There is no SpeculativeModel {table['spec']['model']} in this namespace. Check spec.model."
    return with_conditions(table.get("status", {}), table, [Condition("Ready", False, "NoModel", message)], now)


def _workers(observed: Observed) -> list[tuple[str, Worker]]:
    spec = observed.spec
    lanes: list[tuple[str, Worker]] = [("verifier", group) for group in spec.lanes if group.max_replicas != 0]
    return [*lanes, *[("drafter", spec.drafters)] * spec.has_drafter_pool]


def _recipe(observed: Observed, revision: Revision, role: str, worker: Worker) -> str:
    """A hash of what a worker's times depend on, but for its node. Groups that agree in it share their tables."""
    spec = observed.spec
    devices = [worker.gpu_resource, worker.gpus] if worker.gpus else dig(worker.resources, "limits", "cpu")
    variables = [variable for variable in spec.env if variable["name"] in _SPEED_VARIABLES]
    image = spec.image or observed.settings.image
    return digest(role, image, pods.model_args(observed, revision, worker), devices, variables)


def _needs(observed: Observed, revision: Revision, covered: set[tuple[str, NodeType | None]]) -> dict[str, Need]:
    """By the names of their tables."""
    needs: dict[str, Need] = {}
    for role, worker in _workers(observed):
        recipe = _recipe(observed, revision, role, worker)
        for kind in observed.nodes.types_for(worker):
            if (role, kind) not in covered:
                name = child_name(observed.name, f"{role}-{digest(recipe, kind.label, kind.value)[:8]}")
                needs.setdefault(name, Need(role, worker, kind, revision, recipe))
    return needs


def _table(observed: Observed, name: str, need: Need) -> Object:
    spec = {
        "model": observed.name,
        "role": need.role,
        "nodeType": {"label": need.node_type.label, "value": need.node_type.value},
        "parallelism": max(1, need.worker.gpus),
        "recipe": need.recipe,
    }
    return owned(observed.model, API_VERSION, "CostTable", name, labels(observed.name, "profiler"), spec=spec)


def _place(table: Object) -> tuple[str, NodeType | None]:
    kind = table["spec"].get("nodeType")
    return table["spec"]["role"], kind and NodeType(**kind)


def _has_result(table: Object | None) -> bool:
    return dig(table, "status", "tables") is not None


def _check_supplied(table: Object) -> tuple[Object, Condition]:
    last_good = compact(tables=dig(table, "status", "tables"), device=dig(table, "status", "device"))
    try:
        result = results.check(table["spec"]["tables"], table["spec"]["role"])
    except DraftlineError as error:
        return last_good, Condition("Ready", bool(last_good), "Invalid", str(error))
    message = "Lanes use it if its identity equals their own."
    return {"tables": result.text, "device": result.device}, Condition("Ready", True, "Supplied", message)


def _is_for(status: Object, revision: Revision) -> bool:
    """Whether a supplied table can be of these weights, as far as the operator can tell."""
    return "tables" in status and results.fits(status["tables"], revision)


def _count_users(observed: Observed) -> Counter[str] | None:
    if observed.queue is None:
        return None
    lanes = observed.queue.lanes
    return Counter(
        file for lane in lanes for file in {PurePosixPath(table.file).name for table in lane.selector.tables}
    )


def _summary(
    observed: Observed, revision: Revision | None, needs: dict[str, Need], states: dict[str, tuple[Object, Condition]]
) -> Condition:
    if revision is None:
        return Condition("Profiled", False, "Queued", "The target's revision is not known yet.")
    is_complete = all(name in states and states[name][1].is_true for name in needs)
    if not is_complete and not observed.spec.profiling.enabled:
        return Condition("Profiled", False, "Disabled", "Lanes without a table use their warm-up timings.")
    for reason in _URGENCY:
        for name, (_, ready) in sorted(states.items()):
            if ready.reason == reason:
                is_true = is_complete and reason not in _URGENCY[:2]
                return Condition("Profiled", is_true, reason, f"Cost table {name}: {ready.message}")
    if not is_complete:
        return Condition("Profiled", False, "Queued", "Its cost tables are being created.")
    if not any(observed.nodes.types_for(group) for group in observed.spec.lanes):
        message = "No node could hold a lane. Check the lanes' gpus, resources, nodeSelector and tolerations."
        return Condition("Profiled", False, "NoNodes", message)
    return Condition("Profiled", True, "Measured", "Every type of node that the model may use has a cost table.")
