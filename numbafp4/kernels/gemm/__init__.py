"""The grouped GEMM: three kernels, and the parts that the two on tensor cores share.

Those two compute the transpose, `weights @ x.T`. Weights are decoded into registers, 64 channels to 128
threads, and tokens are the multiply's N. docs/architecture.md defines the words and follows one product.

    dispatch    which kernel serves a product        sm90        TMA and wgmma, for Hopper
    plan        which parts, and their params        sm80        cp.async and mma.sync
    *_tiles     tile shapes, and their cost          simt        no tensor cores

    problem     what every part is told              decoders    from a stage to the multiply's registers
    scheduler   which tile a block does next         mma         the multiplies, and sums split along K
    pipeline    Hopper's ring of stages              scaling     float32 scales, inside the loop along K
    loaders     from global memory to a stage        epilogues   from the sums to the output

    layout, repack, fp32_scales: prepared weights    tokens, scaled_rows: preparing `x`
"""
