"""Fine-tune SmolLM2 in four bits on Python's help text, with PEFT's LoRA, and save the adapter."""

import argparse
from pydoc_data.topics import topics

import peft
import torch
from transformers import AutoTokenizer

import numbafp4.transformers as nfh


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--out", default="adapter")
    options = parser.parse_args()

    torch.manual_seed(0)
    base = nfh.from_pretrained(options.model, format=options.format, device_map="auto", warm_up=False)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear"))
    text = "".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids)
    windows = tokens.unfold(0, options.context, options.context).to(base.device)
    held_out, seen = windows[torch.randperm(len(windows))].tensor_split([8])

    @torch.no_grad()
    def held_out_loss() -> float:
        return model(held_out, labels=held_out).loss.item()

    optimizer, before = torch.optim.AdamW(model.parameters(), 1e-3), held_out_loss()
    for _ in range(options.steps):
        batch = seen[torch.randint(len(seen), (2,))]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"before and after, held-out loss {before:.3f} {held_out_loss():.3f}")
    model.save_pretrained(options.out)


if __name__ == "__main__":
    main()
