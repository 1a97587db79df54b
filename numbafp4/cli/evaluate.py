"""`numbafp4 evaluate`: what quantising cost a language model."""

import json
from pathlib import Path
from typing import Annotated

import typer

from numbafp4.cli.models import CONTEXT, model_folder, text_tools
from numbafp4.cli.terminal import AsJson, print_facts
from numbafp4.ops.checks import float_dtype


def evaluate(
    original: Annotated[str, typer.Argument(help="A folder, or a Hugging Face id.")],
    quantised: Annotated[str, typer.Argument(help="The same model, quantised.")],
    text: Annotated[Path, typer.Option(help="A file of UTF-8 text that calibration did not use.")],
    tokens: Annotated[int, typer.Option(min=2, help="The most of the text to use.")] = 8192,
    context: Annotated[int, typer.Option(min=2, help="The tokens in each window.")] = CONTEXT,
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:N, or auto to use what there is.")] = "auto",
    dtype: Annotated[
        str, typer.Option(help="That of activations and plain weights, such as bfloat16.")
    ] = "float32",
    as_json: AsJson = False,
) -> None:
    """Give both models' perplexity on a text, and the KL divergence between their predictions."""
    tools, folders = text_tools("evaluating"), [model_folder(name) for name in (original, quantised)]
    windows = tools.windows_of(text, folders[0], tokens, context)
    name = float_dtype(dtype, "--dtype").name
    found = tools.scores(*[tools.load(folder, device, dtype=name) for folder in folders], windows)
    if as_json:
        print(json.dumps(found._asdict(), indent=1))
        return
    facts = {
        "tokens": str(found.tokens),
        "perplexity": f"{found.perplexity:.3f}, from {found.original_perplexity:.3f}",
        "KL divergence": f"{found.kl_divergence:.4f} nats a token",
        "same top token": f"{found.same_top_token:.1%}",
    }
    print_facts(facts)
