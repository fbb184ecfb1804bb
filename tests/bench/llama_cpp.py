"""Times llama.cpp's decoding on random 8-bit weights of SmolLM2-135M's sizes."""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import torch

VOCABULARY, WIDTH, MLP_WIDTH, LAYERS, HEADS, KV_HEADS = 49152, 576, 1536, 30, 9, 3


def write_model(file: Path) -> None:
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(VOCABULARY)
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(MLP_WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)

    def matrix(name: str, rows: int, columns: int) -> None:
        kind = gguf.GGMLQuantizationType.Q8_0
        rounded = gguf.quantize(0.02 * torch.randn(rows, columns).numpy(), kind)
        writer.add_tensor(f"{name}.weight", rounded, raw_dtype=kind)

    def norm(name: str) -> None:
        writer.add_tensor(f"{name}.weight", torch.ones(WIDTH).numpy())

    # A file without an output matrix has its head tied to its embedding.
    matrix("token_embd", VOCABULARY, WIDTH)
    norm("output_norm")
    for layer in range(LAYERS):
        for name in ("attn_norm", "ffn_norm"):
            norm(f"blk.{layer}.{name}")
        for name in ("attn_q", "attn_output"):
            matrix(f"blk.{layer}.{name}", WIDTH, WIDTH)
        for name in ("attn_k", "attn_v"):
            matrix(f"blk.{layer}.{name}", WIDTH // HEADS * KV_HEADS, WIDTH)
        for name in ("ffn_gate", "ffn_up"):
            matrix(f"blk.{layer}.{name}", MLP_WIDTH, WIDTH)
        matrix(f"blk.{layer}.ffn_down", WIDTH, MLP_WIDTH)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def milliseconds_a_token(threads: int, folder: Path) -> float:
    """The mean over 32 tokens that follow a prompt of 32."""
    file = folder / "smollm2.gguf"
    if not file.exists():
        write_model(file)
    program = Path(sys.executable).with_name("llama-bench")
    options = f"-p 0 -d 32 -n 32 -t {threads} -o json".split()
    (result,) = json.loads(subprocess.check_output([program, "-m", file, *options]))
    return 1000 / float(result["avg_ts"])
