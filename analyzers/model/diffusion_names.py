"""How diffusers, kohya and single files name the parts of a diffusion pipeline, and the modules of a UNet."""

import re

DENOISER, TEXT_ENCODER = "denoiser", "text_encoder"

_PARTS = [
    (part, re.compile(prefix))
    for part, prefix in [
        (DENOISER, r"lora_(unet|transformer)_|lycoris_|(unet|transformer|(model\.)?diffusion_model)[./]"),
        ("transformer_2", r"transformer_2[./]"),
        (TEXT_ENCODER, r"lora_te1?_|text_encoder[./]|(cond_stage_model|conditioner\.embedders\.0)\.(transformer\.)?"),
        ("text_encoder_2", r"lora_te2_|text_encoder_2[./]|conditioner\.embedders\.1\."),
        ("text_encoder_3", r"lora_te3_|text_encoder_3[./]"),
    ]
]
_LDM_BLOCK = re.compile(r"(?:(input|output)_blocks_([0-9]{1,2})|middle_block)_([0-2])(?:_(.+))?")
_LDM_LAYERS_PER_LEVEL = 3
"""Two residual blocks and a resampler on the way down, and three blocks on the way up, in Stable Diffusion 1 to XL."""
_LDM_IN_A_RESNET = {
    "in_layers_2": "conv1",
    "out_layers_3": "conv2",
    "emb_layers_1": "time_emb_proj",
    "skip_connection": "conv_shortcut",
}
_LDM_OUTSIDE_BLOCKS = {
    "input_blocks_0_0": "conv_in",
    "out_2": "conv_out",
    "time_embed_0": "time_embedding_linear_1",
    "time_embed_2": "time_embedding_linear_2",
    "label_emb_0_0": "add_embedding_linear_1",
    "label_emb_0_2": "add_embedding_linear_2",
}


def split_part(name: str) -> tuple[str | None, str]:
    """Returns the part of a pipeline that a name starts with, if any, and the rest of the name."""
    for part, prefix in _PARTS:
        if found := prefix.match(name):
            return part, name[found.end() :]
    return None, name


def flat_name(module: str) -> str:
    """Returns one spelling for a module within its part: diffusers' name, with kohya's underscores for dots."""
    module = re.sub(r"\.processor\.(to_out)$|\.processor(?=\.)", lambda found: ".to_out.0" if found[1] else "", module)
    flat = module.replace(".", "_").removeprefix("text_model_")
    return _LDM_OUTSIDE_BLOCKS.get(flat) or _from_ldm_block(flat) or flat


def _from_ldm_block(flat: str) -> str | None:
    """Converts a name in the original UNet's flat list of blocks, which single files and SDXL's LoRAs use."""
    if (found := _LDM_BLOCK.fullmatch(flat)) is None:
        return None
    side, number, place, rest = found.groups("")
    if side:
        level, layer = divmod(int(number) - (side == "input"), _LDM_LAYERS_PER_LEVEL)
        block = f"{'down' if side == 'input' else 'up'}_blocks_{level}"
    else:
        block, layer = "mid_block", int(place) // 2
    if rest in ("op", "conv"):
        return f"{block}_{'down' if rest == 'op' else 'up'}samplers_0_conv"
    if rest in _LDM_IN_A_RESNET:
        return f"{block}_resnets_{layer}_{_LDM_IN_A_RESNET[rest]}"
    return f"{block}_attentions_{layer}_{rest}"
