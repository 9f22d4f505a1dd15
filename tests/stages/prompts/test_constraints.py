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
