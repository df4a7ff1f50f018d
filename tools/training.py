"""Whole training steps of decoders with random weights, for the benchmarks that time more than the optimizer."""

from collections.abc import Callable
from typing import Any

from .harness import checked
from .peers import Step

MakeOptimizer = Callable[[list[Any]], Any]
TINY = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


def decoder(name: str, dtype: str, device: str) -> Any:
    """Its name is "GPT-2", "GPT-2 with LoRA", "1B" or "tiny". There is no dropout."""
    import torch
    import transformers

    torch.manual_seed(0)
    if name.startswith("GPT-2"):
        config: Any = transformers.GPT2Config()
    else:
        config = transformers.LlamaConfig(**DECODER_1B if name == "1B" else TINY | {"intermediate_size": 64})
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    if name.endswith("LoRA"):
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", fan_in_fan_out=True))
    return model


def training_step(model: Any, make: MakeOptimizer, tokens: int) -> Step:
    import torch

    optimizer = make([param for param in model.parameters() if param.requires_grad])
    batch = torch.randint(model.config.vocab_size, (1, tokens), generator=torch.Generator().manual_seed(0))
    batch = batch.to(model.device)

    def step() -> None:
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if batch.is_cuda:
            torch.cuda.synchronize()

    return step


def check_on_a_tiny_model(make: MakeOptimizer, reference: MakeOptimizer, device: str, tolerance: float = 1e-4) -> None:
    """Both must be made with a rate that is large enough to show."""
    model, twin = (decoder("tiny", "float32", device) for _ in range(2))
    training_step(twin, reference, 16)()
    expected = [param.detach().cpu() for param in twin.parameters()]
    checked(training_step(model, make, 16), expected, lambda _: [p.cpu() for p in model.parameters()], tolerance)
