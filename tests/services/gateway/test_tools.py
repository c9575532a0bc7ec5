"""A load test and an evaluation, run as people run them against vLLM."""

import json
import os
import subprocess

import pytest
import torch
from transformers import AutoTokenizer

from tests.services.gateway.support import find_url
from tests.support import reference
from tests.support.models import SMOL
from tests.support.programs import find_program, serving

pytestmark = [pytest.mark.slow, pytest.mark.model, pytest.mark.timeout(900)]

KEY = "our-api-key"
FACTS = [  # model-written
    {"text": "The capital of France is", "choices": ["Paris", "a large dog"], "answer": 0},
    {"text": "Two plus two equals", "choices": ["Tuesday", "four"], "answer": 1},
    {"text": "Monday, Tuesday, Wednesday,", "choices": ["Thursday", "banana"], "answer": 0},
]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    log = tmp_path_factory.mktemp("tools") / "log"
    with serving(log, SMOL, "--max-model-len=1024", f"--api-key={KEY}"):
        yield find_url(log.read_text())
    assert "Traceback" not in log.read_text()


def run(name, *args, cwd):
    env = os.environ | {"OPENAI_API_KEY": KEY, "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(cwd / "cache")}
    command = [find_program(name, "Run `make test-all`."), *map(str, args)]
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_guidellm_measures_every_request(url, tmp_path):
    run(
        *("guidellm", "run", "--disable-console", "--backend", f"kind=openai_http,target={url},api_key={KEY}"),
        *("--data", "kind=synthetic_text,prompt_tokens=24,output_tokens=12", "--profile", "kind=concurrent,streams=3"),
        *("--constraint", "kind=max_requests,count=9", "--output", f"kind=json,path={tmp_path / 'report.json'}"),
        cwd=tmp_path,
    )
    requests = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["requests"]
    assert (len(requests["successful"]), requests["errored"]) == (9, [])
    assert all(each["output_tokens"] == 12 and each["time_to_first_token_ms"] > 0 for each in requests["successful"])


def test_lm_eval_gets_the_scores_and_the_text_of_transformers(url, tmp_path):
    (tmp_path / "facts.jsonl").write_text("\n".join(map(json.dumps, FACTS)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "facts.jsonl"}}, "test_split": "test"}
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "{{choices[answer]}}",
            "generation_kwargs": {"until": ["\n"], "max_gen_toks": 5, "do_sample": False},
        },
    }
    for name, task in tasks.items():  # JSON is YAML too
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, "doc_to_text": "text"} | data | task))
    run(
        *("lm_eval", "run", "--model", "local-completions", "--batch_size", 4, "--log_samples", "--output_path", "out"),
        *("--model_args", f"model={SMOL},base_url={url}/v1/completions", "--include_path", ".", "--tasks", *tasks),
        cwd=tmp_path,
    )

    def samples(name):
        return map(json.loads, next(tmp_path.rglob(f"samples_{name}_*.jsonl")).read_text().splitlines())

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    for fact, chosen, written in zip(FACTS, samples("choose"), samples("write"), strict=True):
        prompt = tokenizer.encode(fact["text"])
        for choice, (score, is_greedy) in zip(fact["choices"], chosen["filtered_resps"], strict=True):
            ending = tokenizer.encode(f" {choice}")
            rows = reference.logits(SMOL, prompt + ending, torch.float32).log_softmax(-1)[len(prompt) - 1 : -1]
            assert float(score) == pytest.approx(rows[range(len(ending)), ending].sum().item(), abs=1e-3)
            assert str(is_greedy) == str(rows.argmax(-1).tolist() == ending)
        greedy = tokenizer.decode(reference.greedy(SMOL, prompt, 5, torch.float32), skip_special_tokens=True)
        assert written["filtered_resps"] == [greedy.partition("\n")[0]]
