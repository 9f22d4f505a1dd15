"""An EAGLE-3 head on a real server with two ranks, through the stock client."""

import json
import re

import httpx
import openai
import pytest
import torch

from support.heads import with_head
from support.server import eventually, serving

IDS = list(range(3, 43))


@pytest.mark.extended
def test_a_served_head_changes_no_reply_and_its_guesses_are_counted(tmp_path):
    folder, speculation, model, _ = with_head("qwen3", "speculators")
    flags = "--served-model-name", "base", "-tp", 2, "--speculative-config", json.dumps(speculation)
    with serving(tmp_path, folder, *flags) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        reply = client.completions.create(model="base", prompt=IDS, max_tokens=40, temperature=0, logprobs=0)
        expected = model.generate(
            torch.tensor([IDS]), max_new_tokens=40, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        best = torch.cat(expected.logits).log_softmax(-1).amax(-1).tolist()
        assert reply.choices[0].logprobs.token_logprobs == pytest.approx(best, abs=1e-4)

        def counted(name):
            found = re.search(rf"^\w*{name}_tokens_total\S* (\S+)$", httpx.get(f"{server.url}/metrics").text, re.M)
            return found and float(found[1])

        assert eventually(lambda: counted("accepted")) < counted("drafted")
