"""Tells from its name what a file or a folder beside the weights is for."""

import re

from tfdebug.loaders.formats.registry import SUFFIXES
from tfdebug.loaders.io.file_names import names_gradients

PICKLE_SUFFIXES = (".pkl", ".pickle")


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({pattern})s?(?![a-z])", re.IGNORECASE)


_OPTIMIZER = re.compile(r"opt(im(izer)?)?(_state)?([-_.=].*)?", re.IGNORECASE)
_RESUME_STATE = _words(r"scheduler|scaler|rng|random_state|sampler|data_?loader|dl_state|extra_state")
_ARGUMENTS = _words(r"arg|argument|hparam")
_SETTINGS = re.compile(
    r"(.*[_-])?config\.json|(tokenizer|vocab|added_tokens|special_tokens_map|chat_template|tekken)\.json"
    r"|(vocab|merges)\.txt|chat_template\.jinja|(tokenizer|spiece|spm|sentencepiece(\.bpe)?)\.model"
)
_WEIGHTS = _words(
    r"model|weight|param|ckpt|checkpoint|snapshot|net|network|ema|swa|lora|adapter|head|embed|projector|encoder|decoder"
    r"|generator|discriminator|actor|critic|policy|best|last|final"
)
_DATA = _words(
    r"data|dataset|corpus|input|output|target|label|batch|sample|pred|prediction|logit|latent|feature|cache|buffer"
    r"|rollout|activation|metric|result|stat|history"
)
_LOGS = _words(r"log|run|wandb|mlrun|tensorboard|tb|profiler?|trace")
_WITHOUT_WEIGHTS = re.compile(
    r".*(tfevents.*|\.(md|rst|txt|log|out|err|csv|tsv|jsonl|ndjson|ya?ml|toml|ini|cfg|xml|html|pdf|ipynb|py|pyc|sh|lock"
    r"|png|jpe?g|gif|webp|bmp|tiff?|svg|wav|mp3|flac|ogg|mp4|webm|avi|mov|parquet|arrow|feather|xlsx?|db|sqlite3?"
    r"|wandb|model|spm|tiktoken|vocab|jinja)(\.gz)?)",
    re.IGNORECASE,
)
_EXPORT = re.compile(
    r"(consolidated|openvino_|open_clip_|ggml).*|.*\.(gguf|onnx(_data|\.data)?|tflite|ot|mlmodel|engine|pte)",
    re.IGNORECASE,
)
_POINTERS = ("latest", "latest_checkpointed_iteration.txt", "last_checkpoint", "checkpoint")


def has_tensor_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIXES + PICKLE_SUFFIXES)


def names_optimizer_state(name: str) -> bool:
    return bool(_OPTIMIZER.fullmatch(name))


def names_resume_state(name: str) -> bool:
    """Whether it is what a resume needs besides the weights and the optimizer, such as `rng_state.pth`."""
    return bool(_RESUME_STATE.search(name)) and has_tensor_suffix(name)


def names_arguments(name: str) -> bool:
    """Whether it is a trainer's pickled settings, which are often published with the model."""
    return bool(_ARGUMENTS.search(name)) and has_tensor_suffix(name)


def names_settings(name: str) -> bool:
    """Whether it is a config or a part of a tokenizer, which is loaded with the weights."""
    return bool(_SETTINGS.fullmatch(name))


def names_weights(name: str) -> bool:
    """Whether a word in the name says that it holds what training has changed."""
    return bool(_WEIGHTS.search(name)) or names_optimizer_state(name)


def names_data(name: str) -> bool:
    """Whether it is named for a model's inputs or outputs, in which NaN may be ordinary."""
    return bool(_DATA.search(name) or names_gradients(name)) and not names_weights(name)


def names_bookkeeping(name: str) -> bool:
    """Whether a file with a checkpoint's suffix is plainly not the model, as with a data loader's state."""
    return names_resume_state(name) or names_optimizer_state(name) or names_data(name)


def names_logs(name: str) -> bool:
    return bool(_LOGS.search(name))


def cannot_hold_weights(name: str) -> bool:
    """Whether its suffix is that of a document, a log, a table, a picture, a sound or a tokenizer."""
    return bool(_WITHOUT_WEIGHTS.fullmatch(name))


def names_an_export(name: str) -> bool:
    """Whether it is the model again for another runtime, as publishers add beside the usual files."""
    return bool(_EXPORT.fullmatch(name))


def names_a_pointer(name: str) -> bool:
    """Whether it is the small file in which a trainer names its latest checkpoint."""
    return name in _POINTERS
