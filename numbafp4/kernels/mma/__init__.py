"""The grouped GEMM on `mma.sync`, `cp.async` and `ldmatrix`, for every listed GPU but Hopper.

A team is four warps, each with 16 channels of every strip of the tile and all of its tokens, so weights
are decoded once. All its threads copy lines into a ring of stages. Several blocks share a multiprocessor,
and where tiles are too few for that, a block has several teams that split K.
"""
