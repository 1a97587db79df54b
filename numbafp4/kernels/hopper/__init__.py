"""The grouped GEMM for Hopper: TMA, wgmma, warp specialisation and a persistent grid.

It computes the transpose, `weights @ x.T`. Weights are decoded into wgmma's register operand, 64
channels to a warpgroup, and tokens are its N, so a tile is only as wide as its expert has rows.

    producer warp                 ring of stages               consumer warpgroups
    schedule: the next tile  -->  tile record             -->  mainloop: decode, then wgmma
    pipeline: start copies   -->  activations and slabs   -->  epilogue: add bias and store
"""
