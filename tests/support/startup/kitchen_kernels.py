"""Stand-ins for comfy-kitchen's int8 and sparse attention, which only a real GPU runs.

Their errors are smooth, so that the order of a sum cannot tip a rounding. They depend on which keys are neighbours,
as the real ones' do. Each call's process and sizes are added to the file that TEST_KITCHEN names.
"""

import json
import os

from support.virtual_gpu.activate import AfterImport


def _mend(kitchen):
    import torch
    import torch.nn.functional as F

    # A worker refuses to open files while a patch runs.
    calls = os.open(os.environ["TEST_KITCHEN"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def attend(name, q, k, v, scale=None, attn_mask=None):
        """On `[batch, heads, tokens, dim]`."""
        os.write(calls, f"{json.dumps([os.getpid(), name, q.shape[1], q.shape[2], k.shape[2]])}\n".encode())
        return F.scaled_dot_product_attention(q, k + k.roll(1, 2) / 8, v, attn_mask, scale=scale, enable_gqa=True)

    def int8(*tensors, **options):
        return attend("int8", *tensors, **options)

    kitchen.sage_attention._int8_attention_cuda = int8
    kitchen.int8_attention_is_available = lambda device=None: True
    kitchen.prequantize_int8_attention = lambda *tensors, **options: (tensors, options)
    kitchen.int8_attention_from_prequantized = lambda given: int8(*given[0], **given[1])

    @torch.library.custom_op("comfy_kitchen::sparse_stand_in", mutates_args=())
    def sparse(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return attend("sparse", *(each.transpose(1, 2) for each in (q, k, v))).transpose(1, 2).contiguous()

    def sol_attn_chunked(qkv_chunks, t, h, rope_freqs, qk_norm_weights, kmean=None, vscale=None, coarse_gate=None, **_):
        chunks = list(qkv_chunks() if callable(qkv_chunks) else qkv_chunks)
        assert all(type(each) is torch.Tensor for each in chunks) and rope_freqs.shape[1] == t
        q, k, v = torch.cat(chunks).view(1, t, 3, h, -1).unbind(2)
        q, k = (F.rms_norm(each, each.shape[3:], weight) for each, weight in zip((q, k), qk_norm_weights, strict=True))
        statistics = k[0].mean(0), v[0].abs().mean(0)
        if kmean is not None:
            q, v = q + kmean, v * (1 + vscale / 4)
        out = attend("chunked", *(each.transpose(1, 2) for each in (q, k, v))).transpose(1, 2).contiguous()
        return out if coarse_gate is None else out + coarse_gate, *statistics

    kitchen.sol_attn_is_available = lambda device=None: True
    kitchen.sol_attn = lambda q, k, v, **_: torch.ops.comfy_kitchen.sparse_stand_in(q, k, v)
    kitchen.sol_attn_chunked = sol_attn_chunked


def install():
    AfterImport("comfy_kitchen", _mend)
