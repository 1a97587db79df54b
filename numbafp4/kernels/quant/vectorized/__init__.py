"""Encoding, decoding and block quantisation at memory speed, for aligned arrays and common blocks.

    tiles      which values a thread holds
    transfer   moving them in the widest loads and stores
    maxima     the largest magnitude of each block, across threads
    source     those two together, and the survey of a whole matrix
    codec      codes from values and back, by hardware converts or in software

Everything here is built from modelled instructions, so tests run it for any architecture with no GPU.
"""
