"""`numbafp4 generate`: a model's answer to a prompt."""

import sys
import time
from typing import Annotated, Any

import typer

from numbafp4.checkpoints.hub import local_path
from numbafp4.cli.models import import_transformers
from numbafp4.cli.terminal import printable, readable_size


def generate(
    model: Annotated[str, typer.Argument(help="A folder, or a Hugging Face id.")],
    prompt: str,
    format: Annotated[str | None, typer.Option(help="Quantise a plain model to this as it loads.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:N, or auto to use what there is.")] = "auto",
    compute_dtype: Annotated[str, typer.Option(help="What products round activations to.")] = "bfloat16",
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if it has one.")] = True,
) -> None:
    """Stream a model's likeliest answer, and report its memory and speed."""
    transformers = import_transformers("generating")
    from numbafp4.transformers import from_pretrained

    path = local_path(model, whole=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path if path.is_dir() else path.parent)
    if chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    if not inputs["input_ids"].numel():
        raise ValueError(f"the prompt has no tokens, or {model} has no tokenizer")
    loaded = from_pretrained(path, format=format, device_map=device, compute_dtype=compute_dtype)
    if not loaded.can_generate():
        raise ValueError(f"{model} is a {type(loaded).__name__}, which does not generate text")

    times: list[float] = []

    class Streamer(transformers.TextStreamer):  # type: ignore[name-defined]
        def put(self, value: Any) -> None:
            times.append(time.perf_counter())
            super().put(value)

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            shown = "".join(each if each in "\n\t" else printable(each) for each in text)
            print(shown, end="\n" * stream_end, flush=True)

    streamer = Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    loaded.generate(**inputs.to(loaded.device), max_new_tokens=max_tokens, do_sample=False, streamer=streamer)
    # The prompt comes first, and then the token that reading it gave.
    facts = [f"{readable_size(loaded.get_memory_footprint())} of weights on {loaded.device}"]
    facts.append(f"first token in {times[1] - times[0]:.2f} s")
    if len(times) > 2:
        facts.append(f"then {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens a second")
    print(", ".join(facts), file=sys.stderr)
