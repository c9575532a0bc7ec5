"""The series, and the dashboard, alerts and manual that name them."""

import asyncio
import json
import re
import subprocess
from pathlib import Path

import yaml

from tests.services.gateway.support import ENDLESS, MODEL, long_model, open_api
from tests.support.programs import find_program
from tests.support.stack import eventually

ROOT = Path(__file__).parents[3]
MONITORING = ROOT / "helm/draftline/monitoring"
SERIES = re.compile(r"(?:vllm:|draftline_)\w+")
RULES = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", ())]


def promtool(*args, **options):
    command = [find_program("promtool", "Install Prometheus, or run `make test` on Debian or Ubuntu."), *args]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


async def metrics_when(api, condition):
    """A lane reports its gauges about once a second."""
    async with asyncio.timeout(60):
        while not condition(metrics := await api.metrics()):
            await asyncio.sleep(0.05)
    return metrics


async def test_the_counters_add_up_to_what_clients_were_told(zoo):
    async with open_api(zoo.model(), zoo.drafter(), policy="fixed:3") as api:
        options = {"max_tokens": 40, "ignore_eos": True, "temperature": 1}
        results = await asyncio.gather(*(api.stack.client.generate("a cat", seed=seed, **options) for seed in range(3)))
        await api.http.post("/v1/completions", json={"prompt": ""})
        await eventually(api.stack.holds_nothing)
        metrics = await api.metrics()

    kept, accepted, steps = (
        sum(getattr(r, name) for r in results) for name in ("num_kept", "num_accepted", "num_steps")
    )
    assert metrics("vllm:prompt_tokens_total", model_name=MODEL, engine="0") == 3 * 6
    assert metrics("vllm:generation_tokens_total") == metrics("vllm:request_generation_tokens_sum") == 3 * 40
    assert metrics("vllm:request_success_total") == metrics("vllm:request_success_total", finished_reason="length") == 3
    assert (metrics("draftline_calls_total", protocol="grpc", code="OK"), metrics("draftline_calls_total")) == (3, 4)
    assert metrics("vllm:spec_decode_num_draft_tokens_total") == metrics("draftline_lane_budget_slots_sum") == kept
    assert metrics("vllm:spec_decode_num_accepted_tokens_total") == accepted
    assert metrics("draftline_lane_wasted_rows_total") == kept - accepted > 0
    assert metrics("draftline_lane_rows_total") == 3 * 6 + (steps - 3) + kept
    by_slot = [metrics("vllm:spec_decode_num_accepted_tokens_per_pos_total", position=slot) for slot in "012"]
    assert sum(by_slot) == accepted and metrics("vllm:spec_decode_num_drafts_total") >= by_slot[0] > by_slot[2] > 0
    assert metrics("vllm:inter_token_latency_seconds_count") == steps - 3
    parts = sum(metrics(f"vllm:request_{part}_time_seconds_sum") for part in ("queue", "prefill", "decode"))
    assert 0 < metrics("vllm:request_queue_time_seconds_sum") < parts <= metrics("vllm:e2e_request_latency_seconds_sum")
    assert 0 < metrics("draftline_lane_tile_fill_ratio_sum") <= metrics("draftline_lane_tile_fill_ratio_count")


async def test_each_prompt_reports_its_longest_choice(zoo):
    body = {"prompt": ["ab", "ba"], "n": 4, "seed": 0, "max_tokens": 60, "stop": "a", "return_token_ids": True}
    async with open_api(zoo.model()) as api:
        choices = (await api.http.post("/v1/completions", json=body)).json()["choices"]
        metrics = await api.metrics()

    lengths = [len(each["token_ids"]) for each in choices]
    assert len(set(lengths)) > 2
    assert metrics("vllm:request_max_num_generation_tokens_count") == 2
    assert metrics("vllm:request_max_num_generation_tokens_sum") == max(lengths[:4]) + max(lengths[4:])


async def test_blocks_that_only_the_prefix_cache_holds_count_as_free(zoo):
    async with open_api(long_model(zoo), policy="off", kv_cache_tokens=50_000) as api:
        body = ENDLESS | {"prompt": "ab" * 100, "stream": True}
        async with api.http.stream("POST", "/v1/completions", json=body):
            await metrics_when(api, lambda metrics: 200 / 50_000 <= metrics("vllm:kv_cache_usage_perc") < 1)
        await metrics_when(api, lambda metrics: metrics("vllm:kv_cache_usage_perc") == 0)
        assert (await api.stack.client.generate("ab" * 100, max_tokens=1)).num_cached_tokens > 150


async def test_promtool_accepts_the_series_and_they_are_those_of_the_dashboard_the_alerts_and_the_manual(zoo):
    async with open_api(zoo.model(), "suffix", policy="fixed:2", served_model_name='a "name"\\\n') as api:
        await api.stack.client.generate("abababab", max_tokens=20, ignore_eos=True)
        metrics = await metrics_when(api, lambda metrics: any("drift" in each.name for each in metrics.all))
        text = (await api.http.get("/metrics")).text

    complaints = promtool("check", "metrics", input=text).stdout.splitlines()
    # Prometheus would rather keep colons for recording rules, but these names are vLLM's.
    assert [
        line for line in complaints if not re.fullmatch(r"vllm:\w+ metric names should not contain ':'", line)
    ] == []
    used = set(SERIES.findall(" ".join([*QUERIES, *(rule["expr"] for rule in RULES)])))
    assert used <= {each.name for each in metrics.all}
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert set(SERIES.findall(manual)) == set(re.findall(rf"# TYPE ({SERIES.pattern})", text))
    assert re.findall(r"^\| `(Draftline\w+)`", manual, re.MULTILINE) == [rule["alert"] for rule in RULES]


def test_the_dashboards_queries_are_valid(tmp_path):
    rules = [{"record": f"query{n}", "expr": each.replace("$__rate_interval", "1m")} for n, each in enumerate(QUERIES)]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    result = promtool("check", "rules", tmp_path / "rules.yaml")
    assert result.returncode == 0, result.stdout


GATEWAY, LANE = 'job="j", instance="g", model_name="m"', 'job="j", instance="l"'
WELL = {  # a value each minute
    f"draftline_healthy{{{GATEWAY}}}": "1x60",
    f"draftline_queue_up{{{GATEWAY}}}": "1x60",
    f'draftline_calls_total{{{GATEWAY}, code="OK"}}': "0+600x60",
    f'draftline_calls_total{{{GATEWAY}, code="INTERNAL"}}': "0+1x60",
    f'draftline_calls_total{{{GATEWAY}, code="RESOURCE_EXHAUSTED"}}': "0x60",
    f'vllm:request_queue_time_seconds_bucket{{{GATEWAY}, le="10"}}': "0+600x60",
    f'vllm:request_queue_time_seconds_bucket{{{GATEWAY}, le="20"}}': "0+600x60",
    f'vllm:request_queue_time_seconds_bucket{{{GATEWAY}, le="+Inf"}}': "0+600x60",
    f"draftline_lane_verifier_up{{{LANE}}}": "1x60",
    f"draftline_lane_selector_up{{{LANE}}}": "1x60",
    f"draftline_lane_drafters{{{LANE}}}": "0x60",  # it never had one
    f"draftline_lane_failovers_total{{{LANE}}}": "0x30 64x30",  # one lost lane
    f"draftline_lane_preemptions_total{{{LANE}}}": "0+1x60",
    f"draftline_lane_rows_total{{{LANE}}}": "0+600x60",
    f'draftline_lane_cost_table_drift_ratio{{{LANE}, table="verifier", source="profile"}}': "1.1x60",
    f'draftline_lane_cost_table_drift_ratio{{{LANE}, table="suffix", source="profile"}}': "3x60",
    f"draftline_lane_estimated_speedup_ratio{{{LANE}}}": "1x60",
}
TROUBLES = [  # the series that change, by a part of their names, and the one alert that must fire
    ({}, None),
    ({"healthy": "0x60"}, "NoLane"),
    ({"healthy": "0x60", "queue_up": "0x60"}, "QueueDown"),
    ({"INTERNAL": "0+60x60"}, "Errors"),
    ({"RESOURCE_EXHAUSTED": "0+60x60"}, "Overloaded"),
    ({'le="10"': "0+300x60"}, "LongWaits"),
    ({"verifier_up": "0x60", "selector_up": "0x60"}, "VerifierDown"),
    ({"selector_up": "0x60"}, "NotSpeculating"),
    ({"drafters": "2x10 0x50"}, "NotSpeculating"),
    ({"failovers": "0+1x60"}, "Failovers"),
    ({"preemptions": "0+60x60"}, "Preemptions"),
    ({"drift": "1.5x60"}, "CostTableDrift"),
    ({"speedup": "0.9x60"}, "SpeculationLoses"),
    ({"drift": "1.5x60", "speedup": "0.9x60", "rows": "0x60"}, None),  # an idle lane's last readings
]


def test_each_alert_fires_for_its_trouble_and_for_no_other(tmp_path):
    def case(changes, alert):
        series = WELL | {name: values for part, values in changes.items() for name in WELL if part in name}
        firing = [{"labels": f'{{alertname="Draftline{alert}"}}', "value": 1}] if alert else []
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "interval": "1m",
            "promql_expr_test": [{"expr": query, "eval_time": "50m", "exp_samples": firing}],
        }

    cases = {"rule_files": [str(MONITORING / "alerts.yaml")], "tests": [case(*each) for each in TROUBLES]}
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump(cases))
    result = promtool("test", "rules", tmp_path / "cases.yaml")
    assert result.returncode == 0, result.stdout
    assert {f"Draftline{alert}" for _, alert in TROUBLES if alert} == {rule["alert"] for rule in RULES}
