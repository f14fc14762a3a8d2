"""Layers on many H100s, compiled with XLA's real GPU pipeline on a machine that has none."""

import os

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
# Autotuning and CUB's sort would ask for a real device.
os.environ["XLA_FLAGS"] = (
    "--xla_gpu_autotune_level=0 --xla_gpu_enable_cub_radix_sort=false "
    f"--xla_gpu_cuda_data_dir={os.environ.get('CUDA_ROOT', '/usr/local/cuda')}"
)
