"""Tells from its name what a file or a folder beside the weights is for."""

import re

from tfdebug.loaders.formats.registry import SUFFIXES
from tfdebug.loaders.io.file_names import names_gradients
from tfdebug.loaders.tensors.state_keys import names_a_metric

PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib")


_OPTIMIZER = re.compile(r"opt(im(izer)?)?(_state)?([-_.=].*)?", re.IGNORECASE)
_RESUME_STATE = r"scheduler|scaler|rng|random_state|sampler|data_?loader|dl_state|extra_state"
_ARGUMENTS = r"arg|argument|hparam"
_TOKENIZER_JSON = r"(tokenizer|vocab|added_tokens|special_tokens_map|chat_template|tekken)\.json"
_SETTINGS = re.compile(
    rf"(.*[_-])?config\.json|{_TOKENIZER_JSON}"
    r"|(vocab|merges)\.txt|chat_template\.jinja|(tokenizer|spiece|spm|sentencepiece(\.bpe)?)\.model"
)
_LOADED_JSON = re.compile(
    r"((generation|tokenizer|adapter|\w*processor|scheduler|quantiz\w+)_)?config\.json"
    rf"|{_TOKENIZER_JSON}|trainer_state\.json"
)
_WEIGHTS = (
    r"model|weight|param|ckpt|checkpoint|snapshot|net|network|ema|swa|lora|adapter|head|embed|projector|encoder|decoder"
    r"|generator|discriminator|actor|critic|policy|best|last|final"
)
_DATA_SET = r"data|dataset|corpus|input|image|cache|latent|feature"
_RESULTS = (
    r"output|target|label|batch|sample|pred|prediction|logit|buffer|rollout|activation|metric|result|stat|history"
)
_SOURCE_CODE = r"code|src|source"
_LOG = r"log|profiler?|trace|report|tfdebug"
_LOG_FOLDER = r"run|wandb|mlrun|tensorboard|tb"
_MARKER = r"done|success|completed?|finished"
_WITHOUT_WEIGHTS = re.compile(
    r".*(tfevents.*|\.(md|rst|txt|log|out|err|csv|tsv|jsonl|ndjson|ya?ml|toml|ini|cfg|xml|html|pdf|ipynb|py|pyc|sh|lock"
    r"|png|jpe?g|gif|webp|bmp|tiff?|svg|wav|mp3|flac|ogg|mp4|webm|avi|mov|parquet|arrow|feather|xlsx?|db|sqlite3?"
    r"|wandb|spm|tiktoken|vocab|jinja)(\.gz)?)",
    re.IGNORECASE,
)
_EXPORT = re.compile(
    r"(consolidated|openvino_|open_clip_|ggml).*|.*\.(gguf|onnx(_data|\.data)?|tflite|ot|mlmodel|engine|pte)",
    re.IGNORECASE,
)
_POINTERS = ("latest", "latest_universal", "latest_checkpointed_iteration.txt", "last_checkpoint", "checkpoint")


def _has_word(name: str, words: str) -> bool:
    """Whether a name holds one of these words. Most runs ask for few, so each pattern is compiled on first use."""
    return bool(re.search(rf"(?<![a-z])({words})s?(?![a-z])", name, re.IGNORECASE))


def has_tensor_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIXES + PICKLE_SUFFIXES)


def names_optimizer_state(name: str) -> bool:
    return bool(_OPTIMIZER.fullmatch(name))


def names_resume_state(name: str) -> bool:
    """Whether it is what a resume needs besides the weights and the optimizer, such as `rng_state.pth`."""
    return _has_word(name, _RESUME_STATE) and has_tensor_suffix(name)


def names_arguments(name: str) -> bool:
    """Whether it is a trainer's pickled settings, which are often published with the model."""
    return _has_word(name, _ARGUMENTS) and has_tensor_suffix(name)


def names_settings(name: str) -> bool:
    """Whether it is a config or a part of a tokenizer, which is loaded with the weights."""
    return bool(_SETTINGS.fullmatch(name))


def names_loaded_json(name: str) -> bool:
    """Whether a framework parses it as JSON. A script's own `.json` may hold comments, or a Python `repr`."""
    return bool(_LOADED_JSON.fullmatch(name))


def names_weights(name: str) -> bool:
    """Whether a word in the name says that it holds what training has changed."""
    return _has_word(name, _WEIGHTS) or names_optimizer_state(name)


def names_a_data_set(name: str) -> bool:
    return _has_word(name, _DATA_SET)


def names_data(name: str) -> bool:
    """Whether it is named for a model's inputs, outputs, scores or source code, in which NaN may be ordinary."""
    is_named = any(_has_word(name, words) for words in (_DATA_SET, _RESULTS, _SOURCE_CODE))
    return (is_named or names_gradients(name) or names_a_metric(name.partition(".")[0])) and not names_weights(name)


def names_a_file_of_weights(name: str) -> bool:
    """Whether both its suffix and a word say so, which is enough to open it even among a data set's files."""
    return names_weights(name) and has_tensor_suffix(name)


def names_a_saved_state(name: str) -> bool:
    """Whether it must be a part of a checkpoint. Raw data is often `.bin` or `.pkl`, so there a word has to say so."""
    if name.endswith((".bin", *PICKLE_SUFFIXES)):
        return names_weights(name) or names_resume_state(name) or names_arguments(name)
    return has_tensor_suffix(name)


def names_bookkeeping(name: str) -> bool:
    """Whether a file with a checkpoint's suffix is plainly not the model, as with a data loader's state."""
    return names_resume_state(name) or names_optimizer_state(name) or names_data(name)


def names_a_log(name: str) -> bool:
    """Whether it is a log, a trace or a report, which may still be written to."""
    return _has_word(name, _LOG)


def names_a_log_folder(name: str) -> bool:
    return names_a_log(name) or _has_word(name, _LOG_FOLDER)


def names_a_marker(name: str) -> bool:
    """Whether it says by its presence that a save is finished, and so may be empty."""
    return _has_word(name, _MARKER)


def cannot_hold_weights(name: str) -> bool:
    """Whether its suffix is that of a document, a log, a table, a picture, a sound or a list of tokens."""
    return bool(_WITHOUT_WEIGHTS.fullmatch(name))


def names_an_export(name: str) -> bool:
    """Whether it is the model again for another runtime, as publishers add beside the usual files."""
    return bool(_EXPORT.fullmatch(name))


def names_a_pointer(name: str) -> bool:
    """Whether it is the small file in which a trainer names its latest checkpoint."""
    return name in _POINTERS


def names_a_module_folder(name: str) -> bool:
    """Whether sentence-transformers keeps a layer there that follows its transformer, as in `2_Dense`."""
    return bool(re.fullmatch(r"[0-9]+_[A-Z]\w*", name))
