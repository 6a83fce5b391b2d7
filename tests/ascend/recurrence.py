"""The gated delta rule, with the limits in the operators' documentation."""

import torch

from ascend.attention import dense


def _scan(query, key, value, beta, g, scale, lengths, initial):
    """Yields the state and the result after each token."""
    dense(query, key, value, beta, g, lengths)
    assert {tensor.dtype for tensor in (query, key, value, beta, initial)} == {torch.bfloat16}
    assert (g.dtype, lengths.dtype) == (torch.float32, torch.int32)
    assert g.shape == beta.shape == value.shape[:2]
    assert lengths.min() >= 1
    assert lengths.sum() == len(value)
    query, key = (part.float().repeat_interleave(value.shape[1] // key.shape[1], 1) for part in (query, key))
    for tokens, state in zip(torch.arange(len(value)).split(lengths.tolist()), initial.float(), strict=True):
        for t in tokens:
            state = state * g[t, :, None, None].exp()
            error = value[t] - torch.einsum("hvk,hk->hv", state, key[t])
            state = state + torch.einsum("h,hv,hk->hvk", beta[t].float(), error, key[t])
            yield state.bfloat16(), (scale * torch.einsum("hvk,hk->hv", state, query[t])).bfloat16()


def npu_recurrent_gated_delta_rule(query, key, value, state, *, beta, scale, actual_seq_lengths, ssm_state_indices, g):
    dense(state, ssm_state_indices)
    assert (ssm_state_indices.dtype, ssm_state_indices.shape) == (torch.int32, (len(value),))
    assert actual_seq_lengths.max() <= 8
    assert max(state.shape[1:]) <= 256
    assert len(state) >= len(value)
    initial = state[ssm_state_indices[actual_seq_lengths.cumsum(0) - actual_seq_lengths]]
    states, results = zip(*_scan(query, key, value, beta, g, scale, actual_seq_lengths, initial), strict=True)
    state[ssm_state_indices] = torch.stack(states)
    return torch.stack(results)


def npu_chunk_gated_delta_rule(query, key, value, *, beta, initial_state, actual_seq_lengths, scale, g):
    """The documentation also limits lengths to 8 and `g` to -1. Its own example and vllm-ascend do not keep to that."""
    dense(initial_state)
    assert initial_state.shape[1] <= 64
    assert initial_state.shape[2:] == (128, 128)
    states, results = zip(*_scan(query, key, value, beta, g, scale, actual_seq_lengths, initial_state), strict=True)
    return torch.stack(results), torch.stack([states[end - 1] for end in actual_seq_lengths.cumsum(0)])
