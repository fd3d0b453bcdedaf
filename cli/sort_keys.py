"""The keys that each command's `--sort` takes, besides `name`.

The views define them, but import NumPy, which `--help` must not wait for. A test holds the two to each other.
"""

SORT_KEY_NAMES = {
    "inspect": "largest, zeros, count, nan, inf, min, max, mean, std, rms, l2, skewness, kurtosis, entropy",
    "compare": "relative_l2, max_abs_diff, cosine, changed, count",
    "gradients": "share, l2, rms, weight_ratio, count, nan",
    "optimizer": "update_rms, update_ratio, epsilon_share, lost_share, step, lr",
    "architecture": "parameters, bytes, tensors",
    "spectrum": "spectral_norm, stable_rank, effective_rank, rank_99, alpha, error, ks_distance, int8_error, "
    "int4_error, traps, relative_l2, rank_90, rank, lora_rank",
    "attention": "q_norm, k_norm, v_norm, o_norm, ov_norm, logit_scale, similarity, entropy, relative_entropy, "
    "first_token, previous_token, local",
    "activations": "max_abs, rms, nan, relative_l2, dead",
    "saliency": "importance, signed, count",
    "graph": "flops, activation_bytes, depth",
    "ranks": "relative_l2, max_abs_diff, changed",
    "profile": "self_seconds, total_seconds, gpu_seconds, calls",
    "memory": "bytes, allocations",
}
