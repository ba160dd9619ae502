"""DeepSpeed's inference collectives and tensor parallelism, on shared memory."""

from datetime import timedelta

import pytest
import torch

from support.under_deepspeed import count_native_calls, import_deepspeed, run_deepspeed_ranks

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def reduce_every_way(comm, rank, calls):
    for dtype in DTYPES:
        base = torch.arange(12, dtype=dtype).view(3, 4)
        for op, factor in [(comm.ReduceOp.SUM, 3), (comm.ReduceOp.MAX, 2), (comm.ReduceOp.MIN, 1)]:
            calls.clear()
            comm.inference_all_reduce(transposed := (base * (rank + 1)).t(), op=op)
            assert torch.equal(transposed, (base * factor).t()) and calls["shared memory"]
        assert torch.ops.deepspeed.inference_all_reduce_(base).sum() == 132
    alone = [comm.new_group([member]) for member in range(2)][rank]
    comm.inference_all_reduce(values := torch.ones(2), group=alone)
    assert values.tolist() == [1, 1]

    def traced(x):
        return torch.ops.deepspeed.inference_all_reduce_(x * (rank + 1)) + 1

    assert torch.compile(traced, backend="aot_eager", fullgraph=True)(values).tolist() == [4, 4]
    comm.monitored_barrier()
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"Rank 1 failed"):
            comm.monitored_barrier(comm.new_group([0, 1]), timedelta(seconds=0.2))
    else:
        comm.new_group([0, 1])
    comm.barrier()


def generate(rank):
    deepspeed, calls = import_deepspeed(rank), count_native_calls()
    from transformers import LlamaConfig, LlamaForCausalLM

    deepspeed.init_distributed()
    reduce_every_way(deepspeed.comm, rank, calls)
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 64}
    config = LlamaConfig(**shape, num_attention_heads=4, initializer_range=0.2, eos_token_id=None)
    prompt, results = torch.tensor([[5, 9, 33, 2, 17]]), []
    for dtype in DTYPES:
        torch.manual_seed(29)  # no near tie, which rounding on another processor could flip
        model = LlamaForCausalLM(config).to(dtype).eval()
        expected = model.generate(prompt, max_new_tokens=8, do_sample=False)
        engine = deepspeed.init_inference(model, tensor_parallel={"tp_size": 2}, dtype=dtype)
        calls.clear()
        tokens = engine.generate(prompt, max_new_tokens=8, do_sample=False)
        rows = engine.module.model.layers[0].self_attn.q_proj.weight.shape[0]
        results.append((tokens.tolist(), expected.tolist(), rows, calls["shared memory"]))
    return results


def test_collectives_then_a_sharded_llama_in_three_dtypes():
    for results in run_deepspeed_ranks(generate, 2):
        for tokens, expected, rows, exchanges in results:
            assert tokens == expected and len(set(tokens[0])) > 6
            assert rows == 32 and exchanges
