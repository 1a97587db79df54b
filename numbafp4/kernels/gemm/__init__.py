"""The grouped GEMM: four kernels, and the parts that the three on tensor cores share.

Those three compute the transpose, `weights @ x.T`. Weights are decoded into registers, 64 channels to 128
threads, and tokens are the multiply's N. docs/architecture.md defines the words and follows one product.

    dispatch    which kernel serves a product        sm90        TMA and wgmma, for Hopper
    plan        which parts, and their params        sm80        cp.async and mma.sync
    *_tiles     tile shapes                          gemv        the same, for a few rows
    *_launch    a spec, its params and its grid      simt        no tensor cores

    problem     what every part is told              *decoder*   from a stage to the multiply's registers
    scheduler   which tile a block does next         mma         the multiplies
    pipeline    Hopper's ring of stages              scaling     float32 scales, inside the loop along K
    loaders     from global memory to a stage        split_k     adding sums that were split along K
    staging     output through shared memory         epilogues   from the sums to the output

    sm90_costs and guesses say which tile is fastest.
    sm90_producer fills Hopper's stages, and sm90_mainloop, sm90_w4a8 or sm90_blocks consumes them.
    layout, repack, fp32_scales and bases prepare weights, and read_back undoes that.
    transposed reads them the other way round, for gradients.
    tokens and scaled_rows prepare `x`.
"""
