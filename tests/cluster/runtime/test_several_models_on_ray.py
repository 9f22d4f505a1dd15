"""Several models in one `omnistage serve`, while one fails to load, one is killed and one sleeps."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers
import yaml

from omnistage.cluster.plan.deployment import DEFAULT_MODEL
from support import fakes
from support.rig import HTTP, Exchange, Metrics, chat_body, counted, fake_server, picture, titled
from support.server import eventually, serving

pytestmark = pytest.mark.extended
SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLEEPS = {"min": 0, "downscale_delay_s": 1}
QUESTION = "Tell me about the moon."
TOKENS = 16


def states(server):
    return HTTP.get(f"{server.url}/health").json()["models"]


def ask(server, model, *arguments, **options):
    return Exchange().run(server, chat_body(*arguments, **options) | {"model": model, "temperature": 0})


def test_a_model_that_does_not_load_stops_no_other_and_all_share_their_common_stages(tmp_path):
    outage = tmp_path / "outage"
    outage.touch()
    thinkers = {"broken": {"outage": str(outage)}, "steady": {}, "sleepy": {"step_s": 0.02, "replicas": SLEEPS}}
    files = []
    for name, thinker in thinkers.items():
        (tmp_path / name).mkdir()
        files.append(fakes.write_deployment(tmp_path / name, served_model_name=name, stages={"thinker": thinker}))
    with fake_server(*files, until=lambda server: "Serving" in server.log.read_text()) as server:
        eventually(lambda: states(server) == {"broken": "down", "steady": "ready", "sleepy": "asleep"})
        assert "the hub is away" in HTTP.get(f"{server.url}/health").json()["reasons"]["broken/thinker"]
        assert HTTP.get(f"{server.url}/health?model=steady").status_code == 200
        refused = ask(server, "broken")
        assert refused.status == 503 and "broken/thinker" in refused.error
        assert not titled(server, "Stage[sleepy/thinker]") and Metrics(server)("stage_asleep") == 1
        for name in ("steady", "sleepy"):
            reply = ask(server, name, image=picture(), speak=True)
            assert reply.text.split() == counted(5) and reply.sounds
        assert len(titled(server, "Stage[talker]")) == len(titled(server, "Stage[vision]")) == 1
        outage.unlink()
        eventually(lambda: states(server) == {"broken": "ready", "steady": "ready", "sleepy": "asleep"}, 120)
        assert ask(server, "broken").answered
        eventually(lambda: not titled(server, "Stage[sleepy/thinker]"))
        metrics = Metrics(server)
        assert [metrics("requests_total", outcome="done", model=name) for name in ("steady", "sleepy")] == [1, 1]
        assert metrics("requests_total", outcome="unavailable", model="broken") == 1
        assert metrics("stage_restarts_total", stage="sleepy/thinker") == 0
        assert "model=sleepy" in server.log.read_text()


def alone(name, model_class, content):
    processor = transformers.AutoProcessor.from_pretrained(name)
    messages = [{"role": "user", "content": content}]
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    model = model_class.from_pretrained(name, dtype="float32")
    ids = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert len(ids) == TOKENS
    return processor.decode(ids).strip()


def test_two_real_models_answer_as_they_do_alone_while_one_is_killed_and_the_other_sleeps_and_wakes(tmp_path):
    expected = {
        "chat": alone(DEFAULT_MODEL, transformers.AutoModelForImageTextToText, [{"type": "text", "text": QUESTION}]),
        "small": alone(SMOL_LM, transformers.AutoModelForCausalLM, QUESTION),
    }
    assert expected["chat"] != expected["small"]
    chat = {"served_model_name": "chat", "stages": {"vision": False, "listener": False, "talker": False}}
    (tmp_path / "chat.yaml").write_text(yaml.safe_dump(chat))
    (tmp_path / "small.yaml").write_text(
        yaml.safe_dump({"model": SMOL_LM, "served_model_name": "small", "replicas": SLEEPS})
    )

    def answers(*names):
        return dict(zip(names, pool.map(lambda name: ask(server, name, QUESTION, TOKENS).text.strip(), names)))

    arguments = "chat.yaml", "small.yaml", "--dtype", "float32"  # as the reference is, on a GPU too
    with serving(tmp_path, *arguments) as server, ThreadPoolExecutor() as pool:
        assert states(server) == {"chat": "ready", "small": "asleep"}
        assert answers("chat", "small") == expected  # one answers while the other starts
        assert answers("chat", "small", "chat", "small") == expected
        eventually(lambda: not titled(server, "Stage[small/thinker]"))
        assert states(server) == {"chat": "ready", "small": "asleep"}

        [thinker] = titled(server, "Stage[chat/thinker]")
        thinker.kill()
        eventually(lambda: states(server)["chat"] == "down")
        assert answers("small") == {"small": expected["small"]}
        eventually(lambda: states(server)["chat"] == "ready", 300)
        assert answers("chat", "small") == expected
        assert (
            Metrics(server)("stage_restarts_total")
            == Metrics(server)("stage_restarts_total", stage="chat/thinker")
            == 1
        )
