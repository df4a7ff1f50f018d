"""Fine-tunes a language model on a text file, on the GPU, with AdamW's state and arithmetic on the CPU."""

import argparse
from pathlib import Path

import torch
import transformers
from tqdm import trange

from fastadafactor.torch import AdamW

PASSES = 2  # backward passes in an update


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    text = tokenizer(options.text.read_text(), return_tensors="pt", verbose=False).input_ids[0]
    windows = text.unfold(0, min(options.tokens, len(text)), 1)

    optimizer = AdamW(
        model.parameters(), lr=1e-4, max_grad_norm=1.0, offload=True, in_backward=True, accumulation_steps=PASSES
    )
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, options.steps // 10, options.steps)
    model.train()
    for _ in (progress := trange(options.steps, desc=f"on {device}")):
        for batch in windows[torch.randint(len(windows), (PASSES, 1))].to(device):
            loss = model(batch, labels=batch).loss
            (loss / PASSES).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=loss.item(), grad_norm=optimizer.grad_norm)


if __name__ == "__main__":
    main()
