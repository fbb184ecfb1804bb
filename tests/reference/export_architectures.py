"""Exports small architectures of torchvision, timm and transformers, with random weights.

usage: export_architectures.py FOLDER. A file that is there already is kept.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch.export import Dim

Example = tuple[torch.nn.Module, dict[str, torch.Tensor]]

TORCHVISION = [
    "resnet18",
    "resnext50_32x4d",
    "squeezenet1_1",
    "shufflenet_v2_x0_5",
    "mobilenet_v2",
    "mobilenet_v3_small",
    "mnasnet0_5",
    "efficientnet_b0",
    "regnet_x_400mf",
    "regnet_y_400mf",
    "googlenet",
]
# These take any size of image.
TIMM = [
    "test_byobnet",
    "test_convnext",
    "test_efficientnet_gn",
    "test_efficientnet_evos",
    "test_nfnet",
    "test_resnet",
    "test_mambaout",
    "convnextv2_atto",
    "ghostnet_050",
    "lcnet_035",
    "mobilenetv4_conv_small_035",
    "mobileone_s0",
    "repghostnet_050",
    "starnet_s050",
    "dla46x_c",
    "edgenext_xx_small",
    "efficientvit_b0",
    "mobilevit_xxs",
    "pvt_v2_b0",
    "fasternet_t0",
]
TINY = {"img_size": 64, "depth": 2}
TIMM_SIZED: dict[str, dict[str, Any]] = {
    "vit_tiny_patch16_224": TINY,
    "deit_tiny_distilled_patch16_224": TINY,
    "eva02_tiny_patch14_224": {"img_size": 56, "depth": 2},
    "cait_xxs24_224": TINY,
    "xcit_nano_12_p16_224": TINY,
    "beit_base_patch16_224": TINY | {"embed_dim": 48},
    "mixer_s32_224": {"img_size": 64},
    "gmlp_ti16_224": {"img_size": 64},
    "swinv2_tiny_window8_256": {"img_size": 64, "depths": (2, 2), "num_heads": (3, 6)},
}
TEXT = [
    "bert",
    "roberta",
    "distilbert",
    "albert",
    "electra",
    "deberta-v2",
    "mpnet",
    "modernbert",
    "gpt2",
    "gpt_neox",
    "gptj",
    "opt",
    "bloom",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma",
    "gemma2",
    "phi",
    "olmo2",
    "starcoder2",
    "falcon",
    "mixtral",
]
TEXT_TO_TEXT = ["t5", "bart"]
SMALL = {
    **dict.fromkeys(
        ["hidden_size", "d_model", "embedding_size", "word_embed_proj_dim"], 32
    ),
    **dict.fromkeys(["intermediate_size", "hidden_dim", "ffn_dim", "d_ff"], 64),
    **dict.fromkeys(
        ["encoder_ffn_dim", "decoder_ffn_dim", "max_position_embeddings"], 64
    ),
    **dict.fromkeys(["num_hidden_layers", "decoder_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["head_dim", "d_kv", "rotary_dim", "patch_size"], 8),
    "num_key_value_heads": 2,
    "vocab_size": 128,
    "image_size": 32,
    "pad_token_id": 1,
    "use_cache": False,
}


class FirstOutput(torch.nn.Module):  # type: ignore[misc]
    """Gives a plain tensor, so that the file loads in a Python without transformers."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: dict[str, torch.Tensor]) -> Any:
        return self.model(**inputs)[0]


def image(size: int = 64) -> dict[str, torch.Tensor]:
    return {"x": torch.randn(2, 3, size, size)}


def from_torchvision(name: str) -> Example:
    options = (
        {"init_weights": False, "aux_logits": False} if name == "googlenet" else {}
    )
    return torchvision.models.get_model(name, num_classes=10, **options), image()


def from_timm(name: str) -> Example:
    options = TIMM_SIZED.get(name, {})
    return timm.create_model(name, num_classes=10, **options), image(
        options.get("img_size", 64)
    )


def from_transformers(name: str) -> Example:
    config = transformers.AutoConfig.for_model(name)
    for key, value in SMALL.items():
        if hasattr(config, key) and not isinstance(
            getattr(type(config), key, None), property
        ):
            setattr(config, key, value)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:2]
    ids = torch.randint(2, 128, (2, 12))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs["attention_mask"][1, -3:] = 0
    if name in TEXT_TO_TEXT:
        inputs["decoder_input_ids"] = ids[:, :7].clone()
    elif name not in TEXT:
        inputs = {"pixel_values": image(32)["x"]}
    return FirstOutput(transformers.AutoModel.from_config(config)), inputs


def architectures() -> Iterator[tuple[str, Callable[[], Example]]]:
    models = torchvision.models
    for name in TORCHVISION:
        yield f"torchvision_{name}", partial(from_torchvision, name)
    yield (
        "torchvision_vit",
        lambda: (models.VisionTransformer(64, 16, 2, 2, 32, 64), image()),
    )
    yield (
        "torchvision_swin",
        lambda: (models.SwinTransformer([4, 4], 24, [2, 2], [2, 4], [4, 4]), image()),
    )
    for name in [*TIMM, *TIMM_SIZED]:
        yield f"timm_{name}", partial(from_timm, name)
    for name in [*TEXT, *TEXT_TO_TEXT, "vit", "dinov2"]:
        yield f"transformers_{name}", partial(from_transformers, name)


def main() -> None:
    warnings.simplefilter("ignore")
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, make in architectures():
        path = folder / f"{name}.pt2"
        if path.exists():
            continue
        torch.manual_seed(0)
        model, inputs = make()
        with torch.no_grad():
            # A layer that starts as zeros would hide all that comes before it.
            for parameter in model.parameters():
                if not parameter.any():
                    parameter.normal_(std=0.05)
        batch = {key: {0: Dim.AUTO} for key in inputs}
        nested = isinstance(model, FirstOutput)
        arguments, shapes = (inputs, batch) if nested else (inputs["x"], batch["x"])
        program = torch.export.export(
            model.eval(), (arguments,), dynamic_shapes=(shapes,)
        )
        partial_file = folder / "partial" / path.name
        partial_file.parent.mkdir(exist_ok=True)
        torch.export.save(program, partial_file)
        partial_file.rename(path)
        print("exported", name, flush=True)


if __name__ == "__main__":
    main()
