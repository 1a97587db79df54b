"""Train a small GPT on Python's help text, in bfloat16 and in NVFP4 with each part of its recipe removed."""

import argparse
from dataclasses import replace
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import numbafp4.torch as nft

CONTEXT = 64


def nvfp4_with(**changes: Any) -> nft.Recipe:
    return nft.Recipe(*[replace(operand, **changes) for operand in vars(nft.Recipe.named("nvfp4")).values()])


RECIPES = {
    "bfloat16": None,
    "nvfp4": nvfp4_with(),
    "no stochastic rounding": nvfp4_with(rounding="nearest"),
    "no Hadamard": nvfp4_with(hadamard=False),
    "1-D weights": nvfp4_with(block=None),
}


def train(recipe: nft.Recipe | None, options: argparse.Namespace) -> list[float]:
    """Return the loss on held-out text after each tenth of the steps. Every recipe sees the same batches."""
    torch.manual_seed(0)
    text = torch.tensor(list("".join(topics.values()).encode()), device=options.device)
    windows, order = (
        text[: len(text) // CONTEXT * CONTEXT].view(-1, CONTEXT),
        torch.Generator().manual_seed(0),
    )
    held_out, seen = windows[torch.randperm(len(windows))].tensor_split([128])
    sizes = {"n_embd": options.width, "n_layer": options.layers, "n_head": options.width // 32}
    config = GPT2Config(vocab_size=256, n_positions=CONTEXT, bos_token_id=0, eos_token_id=0, **sizes)
    model, losses = GPT2LMHeadModel(config).to(options.device).eval(), []  # `eval` turns dropout off
    if recipe:
        nft.convert_for_training(model, recipe)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, options.steps)

    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast(batch.device.type, torch.bfloat16):
            logits = model(batch[:, :-1]).logits
        return torch.nn.functional.cross_entropy(logits.float().mT, batch[:, 1:])

    for step in range(1, options.steps + 1):
        loss_of(seen[torch.randint(len(seen), (options.batch,), generator=order)]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step * 10 % options.steps < 10:
            with torch.no_grad():
                losses.append(loss_of(held_out).item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("steps", 600), ("batch", 16), ("width", 64), ("layers", 2)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    options = parser.parse_args()
    for name in options.recipes:
        losses = train(RECIPES[name], options)
        print(f"{name:>22}: held-out loss", *(f"{loss:.3f}" for loss in losses), flush=True)


if __name__ == "__main__":
    main()
