"""The rule on the tokens that end a chat model's turn."""

import re
from collections import Counter
from collections.abc import Iterator

from tfdebug.analyzers.common.measured_model import MeasuredModel
from tfdebug.analyzers.core.rule import Hit, rule
from tfdebug.analyzers.core.wording import listed
from tfdebug.analyzers.model.config import ModelConfig
from tfdebug.loaders.checkpoints.configs import GENERATION_CONFIG, MODEL_CONFIG, read_generation_config
from tfdebug.loaders.checkpoints.tokenizer import Tokenizer

_ENDS_A_TURN = re.compile(r"(?<![a-z])(end|eo[ts]|return)|end(?![a-z])|</s>|turn\|>", re.IGNORECASE)
_ENDS_SOMETHING_ELSE = re.compile(
    r"header|role|vision|image|img|video|audio|think|tool|box|ref|quad|response|user|system|developer", re.IGNORECASE
)
_STARTS_THE_NEXT_TURN = re.compile(r"user|human|start_of_turn|im_start", re.IGNORECASE)
_COMMENT = re.compile(r"\{#[^{]*?#\}")


@rule("warning")
def stop_token_mismatch(model: MeasuredModel) -> Iterator[Hit]:
    """The chat template ends a turn with a token on which generation does not stop.

    The model then keeps generating after its answer, until it reaches the length limit. The stop tokens are the
    `eos_token_id` of the generation config, or else of the config. The template is searched, never run, and passes if a
    stop token ends a turn in it or starts the next. A template with no end-of-turn token, such as GLM's, is not
    checked. A base model that ships a chat template also gets this warning.

    Remedy: add the token to `eos_token_id` in generation_config.json.
    """
    for component in model.anatomy.components:
        config = ModelConfig(component.config)
        tokenizer = model.tokenizer(component) if config.has_vocabulary_head else None
        if not isinstance(tokenizer, Tokenizer) or not tokenizer.chat_template:
            continue
        stated = ModelConfig(read_generation_config(component) or {}).token_ids("eos")
        stops = stated or config.token_ids("eos")
        written = _written_tokens(tokenizer)
        ends = [token for token in written if _ends_a_turn(tokenizer, token)]
        ends.sort(key=lambda token: "return" not in tokenizer.tokens[token])  # it ends the last of several messages
        starts = [token for token in written if _STARTS_THE_NEXT_TURN.search(tokenizer.tokens[token])]
        if stops and ends and stops.isdisjoint(ends + starts):
            yield Hit(
                message=f"The chat template ends a turn with {tokenizer.describe(ends[0])}, but generation stops only "
                f"on {listed([tokenizer.describe(token) for token in sorted(stops)])}, as "
                f"{GENERATION_CONFIG if stated else MODEL_CONFIG} says.",
                advice=f"Set eos_token_id to {[ends[0], *sorted(stops)[:8]]} in {GENERATION_CONFIG}, or the model "
                "will keep generating after its answer. A base model that is not meant for chat needs no template.",
                evidence={"turn_end": ends[0], "stops": sorted(stops)},
            )


def _written_tokens(tokenizer: Tokenizer) -> list[int]:
    """Returns the added tokens that the turns hold, by their text or as `eos_token`, the commonest first."""
    template = _COMMENT.sub("", tokenizer.chat_template)
    template = template.rpartition("endfor")[0] or template  # what follows the messages ends no turn
    counts: Counter[int] = Counter()
    for token in sorted(tokenizer.in_use & tokenizer.added):
        text = tokenizer.tokens[token]
        counts[token] = template.count(text) + template.count("eos_token") * (text == tokenizer.named.get("eos"))
    return [token for token, count in counts.most_common() if count]


def _ends_a_turn(tokenizer: Tokenizer, token: int) -> bool:
    text = tokenizer.tokens[token]
    is_named_so = _ENDS_A_TURN.search(text) and not _ENDS_SOMETHING_ELSE.search(text)
    return bool(is_named_so) or text == tokenizer.named.get("eos")
