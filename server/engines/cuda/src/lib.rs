//! Runs models on NVIDIA GPUs.
