"""A stand-in for vLLM 0.36's prefill kernel of Gated DeltaNet, made of 0.32's, which cannot checkpoint."""

import torch

EPSILON = 1e-5
CHECKPOINT_LINE = "Wrote a checkpoint inside a pass"


def prefill_with_checkpoints(
    *,
    initial_state,
    initial_state_indices,
    cu_seqlens,
    output_final_state,
    head_first,
    use_qk_l2norm_in_kernel,
    checkpoint_offsets=None,
    checkpoint_slots=None,
    **inputs,
):
    """As on a GPU, each row's state after `checkpoint_offsets` tokens is written to its slot within the one pass."""

    def prefill(rows, starts, slots):
        tensors = [inputs[name][:, rows].contiguous() for name in ("query", "key", "value", "g", "beta")]
        options = (output_final_state, starts, head_first, use_qk_l2norm_in_kernel, slots, EPSILON)
        return torch.ops._C.chunk_gated_delta_rule_cpu(*tensors, initial_state, *options)

    for row, offset in enumerate([] if checkpoint_offsets is None else checkpoint_offsets.tolist()):
        if offset:
            start = int(cu_seqlens[row])
            initial_state[checkpoint_slots[row]] = initial_state[initial_state_indices[row]]
            prefill(slice(start, start + offset), cu_seqlens.new_tensor([0, offset]), checkpoint_slots[row : row + 1])
            print(CHECKPOINT_LINE, flush=True)
    return prefill(slice(None), cu_seqlens, initial_state_indices)
