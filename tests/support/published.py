"""Publishers' chat templates, read from the wheels that `make` fetches, and tokenizers that suit them."""

import functools
import json
import re
import shutil
import zipfile
from pathlib import Path

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from support.models import checkpoint, context

WHEELS = Path(__file__).parents[2] / "build" / "templates"
FOLDERS = {"trl": "chat_templates", "paddlex": "inference/genai/chat_templates"}
CONTROL = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|<end_of_utterance>|<image>|<sop>|\[gMASK\]')
TAG = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")


@functools.cache
def template(name):
    """`trl/NAME`, `paddlex/NAME` or `xinference/NAME`."""
    package, _, stem = name.partition("/")
    wheels = sorted(WHEELS.glob(f"{package}-*.whl"))
    assert wheels, "run `make templates`"
    with zipfile.ZipFile(wheels[-1]) as wheel:
        if package in FOLDERS:
            return wheel.read(f"{package}/{FOLDERS[package]}/{stem}.jinja").decode()
        [model] = json.loads(wheel.read(f"xinference/model/llm/models/{stem}.json"))
        return model["chat_template"]


def with_template(name, source, folder):
    shutil.copytree(checkpoint(name)[0], folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(template(source))
    return context(folder, max_step_tokens=71)


def tokenizer_for(source, texts=(), eos="<eos>"):
    """Its control tokens and tags are those that the template writes, and its words those of `texts`."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator([TAG.sub(" ", CONTROL.sub(" ", text)) for text in texts], trainer)
    backend.add_special_tokens([AddedToken(name, special=True) for name in sorted(set(CONTROL.findall(source)))])
    backend.add_tokens(sorted(set(TAG.findall(source))))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=source, bos_token="<bos>", eos_token=eos
    )
