"""The benchmarks that start their own server, on shrunken models and with fewer repeats. No time is checked."""

import json
import sys
from unittest import mock

import pytest
from PIL import Image
from transformers import AutoConfig, AutoProcessor

from omnistage.cluster.bench import bare, baseline, conversation, growth, suites, traffic, tts, video, workloads
from omnistage.cluster.bench.stand_in import complete_for_vllm, write_stand_in
from omnistage.cluster.cli.bench import bench
from omnistage.configs import SHAPES

pytestmark = pytest.mark.extended
SMALL = {
    "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32, "thinker_hidden_size": 32, "output_dim": 32,
    "d_model": 32, "encoder_ffn_dim": 32, "decoder_dim": 32, "downsample_hidden_size": 4,
    "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_experts": 8,
    "num_hidden_layers": 1, "encoder_layers": 1, "depth": 1, "accept_hidden_layer": 0,
    "num_attention_heads": 2, "num_key_value_heads": 1, "num_heads": 2, "encoder_attention_heads": 2, "head_dim": 16,
    "mrope_section": [4, 2, 2], "deepstack_visual_indexes": [0], "num_code_groups": 2, "num_quantizers": 2,
}  # fmt: skip


@pytest.fixture
def run(tmp_path, monkeypatch):
    fewer = {
        workloads: {"SINGLE_RUNS": 1, "ROUNDS": 1, "VL_REPLY": 4, "_OMNI_REPLY": 4, "_OMNI_FRAMES": 4},
        conversation: {"_CONVERSATIONS": 1, "TURNS": 2, "_CROWD_TURNS": 1, "_CROWD_ARRIVES_S": 1},
        traffic: {"_ARRIVALS_S": 3, "text_body": lambda: workloads.text_body(reply=4)},
        growth: {"_PROMPT": 20, "VL_REPLY": 2},
        bare: {"ROUNDS": 1, "VL_REPLY": 4},
        baseline: {"VL_REPLY": 4},
        video: {"_RUNS": 1},
        tts: {"_FRAMES": 4},
    }
    for module, values in fewer.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)

    def figures(workload, shape, **options):
        def shrink(part):
            return {key: SMALL.get(key, value) for key, value in part.items()}

        (tmp_path / shape).write_text(json.dumps(json.loads((SHAPES / shape).read_text(), object_hook=shrink)))
        plot = None if workload in ("spec", "lora") or "versus" in options else tmp_path / "out.svg"
        bench(workload, tmp_path / "out.json", plot, shape=tmp_path / shape, **options)
        assert plot is None or "Streams" in plot.read_text()
        found = json.loads((tmp_path / "out.json").read_text())["figures"]
        counts = "gapless", "stalls"
        assert all(
            v > 0 for column in found.values() for name, v in column.items() if not any(c in name for c in counts)
        )
        return found

    return figures


def test_vl_stands_beside_transformers_and_the_bare_engine(run):
    found = run("vl", "qwen2.5-vl-7b.json", streams=2)
    assert {*found["transformers"], "vl7b_http_share", "growth_queue_memory"} < set(found["omnistage"])
    shares = {f"vl7b_{name}_share" for name in ("sampled", "penalty", "json", "logprobs", "proxy")}
    assert shares | {"vl7b_text_tokens_per_s_8", "vl7b_page_first_token_ms", "first_request_ratio"} < set(
        found["omnistage"]
    )
    assert {"vl7b_ready_s", "stage_back_s"} < set(found["omnistage"])


def test_two_servers_take_the_same_loads_in_turn(run):
    """The other server is omnistage too."""
    other = f"{sys.executable} -m omnistage.cluster serve {{model}} --served-model-name {{name}} --port {{port}}"
    loads = ["conversation", "text_64"]
    found = run("vl", "qwen2.5-vl-7b.json", streams=2, versus=f"{other} --load-format dummy", load=loads)
    ours, theirs, ratios = found["omnistage"], found["other"], found["ratio"]
    assert ratios == {
        "vs_conversation": pytest.approx(theirs["vs_conversation"] / ours["vs_conversation"], rel=0.01),
        "vs_text_64": pytest.approx(ours["vs_text_64"] / theirs["vs_text_64"], rel=0.01),
    }


def test_transformers_whole_processor_loads_from_the_checkpoint_that_the_other_server_gets(tmp_path):
    write_stand_in(tmp_path, SHAPES / "qwen2.5-vl-7b.json")
    complete_for_vllm(tmp_path)
    processor = AutoProcessor.from_pretrained(tmp_path)
    [ids] = processor(text=["<|image_pad|>"], images=[Image.new("RGB", (224, 224))])["input_ids"]
    assert list(ids) == [AutoConfig.from_pretrained(tmp_path).image_token_id] * 64


def test_omni_times_speech_and_conversations(run):
    found = run("omni", "qwen3-omni-30b-a3b.json", streams=2)
    assert {"omni_rtf_2", "omni_gapless_streams", "omni_turn_2_first_audio_ms"} < set(found["omnistage"])
    assert {"omni_first_audio_ms_1_per_s", "omni_picture_stalls_2", "omni_turn_ms_6"} < set(found["omnistage"])
    assert "omni_picture_first_audio_ms" in found["omnistage"]


def test_omni_says_when_its_stages_share_an_actor(run, tmp_path):
    with mock.patch.object(suites, "serving", wraps=suites.serving) as serving:
        assert "omni_rtf_2" in run("omni", "qwen3-omni-30b-a3b.json", streams=2, shared_actor=True)["omnistage"]
    assert serving.call_args.args[0]["shared_actors"] == [["thinker", "talker", "code2wav"]]
    assert json.loads((tmp_path / "out.json").read_text())["shared_actor"] == "thinker+talker+code2wav"


def test_speculation_and_adapters_stand_beside_the_plain_model(run):
    found = run("spec", "qwen2.5-vl-7b.json", streams=2)["omnistage"]
    ends = "step_ratio", "worst_share_1", "worst_share_2"
    assert {f"{method}_{end}" for method in ("ngram", "spec") for end in ends} < set(found)
    assert "lora_share" in run("lora", "qwen2.5-vl-7b.json", streams=2)["omnistage"]


def test_tts_is_timed_alone_and_by_several_clients(run):
    found = run("tts", "qwen3-tts-1.7b.json", streams=5)
    assert {"tts_first_audio_ms_1", "tts_audio_s_per_s_5", "tts_stalls_5"} < set(found["omnistage"])


def test_video_is_timed_whole_and_pruned(run):
    found = run("video", "qwen2.5-vl-7b.json")
    assert found["rate 0"]["video_prompt_tokens"] - found["rate 0.75"]["video_prompt_tokens"] == 2048 * 3 // 4
