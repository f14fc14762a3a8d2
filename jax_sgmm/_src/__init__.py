"""The implementation. Each part imports only those below it.

api         signatures, docstrings and validation
layers      what the public functions compute, with their derivatives
container   `Quantized`
ops         the primitives: GEMM and quantization
transforms  JAX's rules for any operation: batching, sharding, lowering
backends    each operation on one device, as CUDA kernels and in plain JAX
core        formats, recipes, activations, operands, groups, tiles and meshes
"""
