"""Split an expert layer between two processes with torch.distributed.

Every rank sees all the tokens, and holds some of the experts. It turns the other experts' ids into -1, which
`moe` skips, and the ranks add up their outputs.
"""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import numbafp4 as nf

RANKS, EXPERTS, TOP_K, TOKENS, HIDDEN, INTERMEDIATE = 2, 8, 2, 64, 256, 128


def parallel_moe(x, gate_up, down, ids, shares, first_expert: int) -> torch.Tensor:
    """`gate_up` and `down` are this rank's experts, from `first_expert` on."""
    own = ids - first_expert
    own = torch.where((own >= 0) & (own < gate_up.shape[0]), own, -1)
    y = nf.moe(x, gate_up, down, own, shares, activation="swiglu", dtype=torch.float32)
    dist.all_reduce(y)
    return y


def run(rank: int, folder: Path) -> None:
    dist.init_process_group("gloo", init_method=(folder / "rendezvous").as_uri(), rank=rank, world_size=RANKS)
    # The file is mapped, so a rank reads only its own experts.
    layer, own = nf.open_checkpoint(folder), slice(rank * EXPERTS // RANKS, (rank + 1) * EXPERTS // RANKS)
    gate_up, down = nf.prepare(layer["gate_up"][own]), nf.prepare(layer["down"][own])

    torch.manual_seed(1)
    x, (logits, ids) = torch.randn(TOKENS, HIDDEN), torch.randn(TOKENS, EXPERTS).topk(TOP_K)
    y = parallel_moe(x, gate_up, down, ids, logits.softmax(1), own.start)

    alone = nf.moe(x, layer["gate_up"], layer["down"], ids, logits.softmax(1), activation="swiglu")
    torch.testing.assert_close(y, alone)
    print(f"rank {rank}, with experts {own.start} to {own.stop - 1}, has the output of one process")
    dist.destroy_process_group()


def main() -> None:
    torch.manual_seed(0)
    shapes = {"gate_up": (EXPERTS, 2 * INTERMEDIATE, HIDDEN), "down": (EXPERTS, HIDDEN, INTERMEDIATE)}
    with tempfile.TemporaryDirectory() as folder:
        layer = {name: nf.quantize(torch.randn(shape) / 16, "nvfp4") for name, shape in shapes.items()}
        nf.save_checkpoint(Path(folder, "layer.safetensors"), layer)
        torch.multiprocessing.spawn(run, (Path(folder),), RANKS)


if __name__ == "__main__":
    main()
