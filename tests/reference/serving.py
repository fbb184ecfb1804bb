"""Compares the served MiniLM and SmolLM2, on their public weights, with transformers."""

import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

SENTENCES = [
    "A man is playing a guitar.",
    "Checkpointing trades time for memory, since backward computes activations again.",
    "Why?",
]
QUESTIONS = ["What is the capital of France?", "Explain gravity to a child."]


def fetch(repository: str, folder: Path) -> Path:
    files = "config.json model.safetensors tokenizer.json tokenizer_config.json"
    for name in files.split():
        if not (folder / name).exists():
            hf_hub_download(repository, name, local_dir=folder)
    return folder


def as_text(ids: Iterable[int]) -> str:
    return " ".join(map(str, ids))


def run(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def embeddings_agree(binary: Path, folder: Path) -> bool:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    hidden = AutoModel.from_pretrained(folder).eval()(**batch).last_hidden_state
    pooled = (hidden * batch.attention_mask[..., None]).sum(1)
    lines = run(binary, folder, *map(as_text, tokenizer(SENTENCES).input_ids))
    ours = torch.tensor([list(map(float, x.split())) for x in lines.splitlines()])
    difference = float((ours - torch.nn.functional.normalize(pooled)).abs().max())
    print(f"minilm: largest absolute difference {difference:.1e}, allowed 1e-4")
    return difference <= 1e-4


def generation_agrees(binary: Path, folder: Path) -> bool:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    agrees = True
    for question in QUESTIONS:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True
        ).input_ids
        whole = model.generate(
            torch.tensor([prompt]), max_new_tokens=64, do_sample=False
        )
        expected = as_text(whole[0, len(prompt) :].tolist())
        ours = run(binary, folder, "float32", "64", as_text(prompt)).strip()
        verdict = "the same" if ours == expected else "NOT the same"
        print(f"smollm2: {len(ours.split())} tokens, {verdict} as transformers'")
        agrees &= ours == expected

    # Four passages of the Python language reference, which every Python has.
    names = ("assignment", "execmodel", "import", "types")
    passages = [as_text(tokenizer(topics[name]).input_ids[:1024]) for name in names]
    perplexities = {}
    for dtype in ("float32", "bfloat16", "int8"):
        each = [float(run(binary, folder, dtype, "0", text)) for text in passages]
        perplexities[dtype] = float(torch.tensor(each).log().mean().exp())
        change = perplexities[dtype] / perplexities["float32"] - 1
        print(f"smollm2, {dtype}: perplexity {perplexities[dtype]:.3f}, {change:+.2%}")
        agrees &= change <= 0.02
    return agrees


def main(examples: Path, weights: Path) -> int:
    minilm = fetch("sentence-transformers/all-MiniLM-L6-v2", weights / "minilm")
    smollm2 = fetch("HuggingFaceTB/SmolLM2-135M-Instruct", weights / "smollm2")
    with torch.inference_mode():
        embeds = embeddings_agree(examples / "embed", minilm)
        generates = generation_agrees(examples / "generate", smollm2)
    return 0 if embeds and generates else 1


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
