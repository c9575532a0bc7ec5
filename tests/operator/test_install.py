"""The chart on a real API server."""

import json

import pytest

from tests.operator.world import CHART

KINDS = "deploy,svc,secret,cm,sa,role,rolebinding,netpol,pdb,specmodel,clusterrole,clusterrolebinding,priorityclass"


def test_it_installs_under_restricted_pod_security_upgrades_and_uninstalls(plane):
    def password():
        return plane.run("kubectl", "-n=life", "get", "secret", "draftline-redis", "-ojsonpath={.data.password}").stdout

    def left():
        found = plane.run("kubectl", "-n=life", "get", KINDS, "-lapp.kubernetes.io/name=draftline", "-ojson").stdout
        metadata = [thing["metadata"] for thing in json.loads(found)["items"]]
        return [each["name"] for each in metadata if each["annotations"]["meta.helm.sh/release-namespace"] == "life"]

    installed = plane.install("life", "--set=model.target=org/model", "--set=model.drafts={suffix,org/draft}")
    assert "PodSecurity" not in installed.stderr
    hooks = plane.run("helm", "-n=life", "get", "hooks", "draftline").stdout
    plane.run("kubectl", "-n=life", "create", "--dry-run=server", "-f-", stdin=hooks)
    first = password()

    plane.run("kubectl", "-n=life", "scale", "specmodel/draftline", "--replicas=3")
    plane.run("helm", "-n=life", "upgrade", "draftline", CHART, "--reuse-values", "--set=model.policy=off")
    spec = json.loads(plane.run("kubectl", "-n=life", "get", "specmodel/draftline", "-ojson").stdout)["spec"]
    assert (spec["policy"], spec["replicas"], spec["drafts"]) == ("off", 3, ["suffix", "org/draft"])
    assert password() == first
    assert len(first) > 32

    assert plane.run("helm", "-n=life", "install", "second", CHART, check=False).returncode != 0
    assert left()
    plane.run("helm", "-n=life", "uninstall", "draftline")
    assert left() == []


@pytest.fixture(scope="module")
def rights(plane):
    plane.install("rights")

    def of(account, namespace="rights"):
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview"}
        user = f"--as=system:serviceaccount:rights:{account}"
        command = ["kubectl", "create", user, "--validate=false", "-ojson", "-f-"]
        answer = json.loads(plane.run(*command, stdin=review | {"spec": {"namespace": namespace}}).stdout)
        rules = answer["status"]["resourceRules"]
        return {(verb, resource) for rule in rules for verb in rule["verbs"] for resource in rule["resources"]}

    return lambda *who: of(*who) - of("default")


def test_a_jobs_account_can_write_results_and_nothing_else(rights):
    assert rights("draftline-profiler") == {("patch", "costtables/status")}


def test_the_operator_reads_no_secret_and_only_nodes_outside_its_namespace(rights):
    assert not {"secrets", "*"} & {resource for _, resource in rights("draftline-operator")}
    assert rights("draftline-operator", "default") == {("list", "nodes"), ("watch", "nodes")}
