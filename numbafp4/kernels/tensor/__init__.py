"""The parts that the tensor-core families plug into their main loops.

Both compute the transpose, `weights @ x.T`: weights are decoded into registers, 64 channels to 128 threads,
and tokens are the multiply's N. Both go along K by *lines*, each 128 bytes of a row of `x`: four steps.

    variant    what a kernel is specialised for
    shell      its parameters and its launch
    schedule   finding tiles from the counts or offsets
    lines      where a tile's weights lie, in the buffer and in a stage
    decode     from a slab in shared memory to registers
    scaling    float32 factors that change along K
    teams      adding up the sums of warpgroups that split K
    epilogue   factors, bias, activation and stores
"""
