import json

import numpy as np

from omnistage.stages.prompts.constraints import GrammarConstraint
from omnistage.stages.prompts.vocabulary import Vocabulary
from support.models import checkpoint


def test_masks_that_are_filled_together_are_each_grammars_own_and_a_broken_one_spoils_no_other():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint("qwen2_5_vl")[0])
    vocabulary = Vocabulary(tokenizer, len(tokenizer), [tokenizer.eos_token_id])
    sources = (json.dumps({"grammars": [{"lark_grammar": f'start: "{text}"'}]}) for text in ("1a", "1b", "2c"))
    grammars = [GrammarConstraint(vocabulary, source) for source in sources]
    for grammar in grammars:
        grammar.accept(tokenizer.convert_tokens_to_ids("1"))
    allowed = [np.unpackbits(grammar.allowed(), bitorder="little").nonzero()[0].tolist() for grammar in grammars]
    assert list(map(tokenizer.decode, allowed)) == ["a", "b", tokenizer.eos_token]


def test_a_grammar_is_compiled_once_for_each_salt_and_each_reply_goes_its_own_way():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint("qwen2_5_vl")[0])
    vocabulary = Vocabulary(tokenizer, len(tokenizer), [tokenizer.eos_token_id])
    source = json.dumps({"grammars": [{"lark_grammar": 'start: "1a" | "2b"'}]})
    for salt, first, then in (("", "1", "a"), ("", "2", "b"), ("other", "1", "a")):
        grammar = GrammarConstraint(vocabulary, source, salt)
        grammar.accept(tokenizer.convert_tokens_to_ids(first))
        assert tokenizer.decode(np.unpackbits(grammar.allowed(), bitorder="little").nonzero()[0].tolist()) == then
    assert vocabulary._compiled.cache_info()[:2] == (1, 2)
