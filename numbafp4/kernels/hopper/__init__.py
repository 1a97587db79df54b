"""The grouped GEMM for Hopper: TMA, wgmma, warp specialisation and a persistent grid.

Each consumer warpgroup takes a strip, and a tile is only as wide as its expert has rows.

    producer warp                 ring of stages               consumer warpgroups
    schedule: the next tile  -->  tile record             -->  mainloop: decode, then wgmma
    producer: start copies   -->  activations and slabs   -->  epilogue: add bias and store
    factors, if they vary    -->  of channels and tokens  -->  promoted sums
"""
