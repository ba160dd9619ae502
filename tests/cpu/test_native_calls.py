"""Chains of bound calls, scratch memory, and products with and without bf16 instructions."""

import pytest
import torch

from ds_accel import ops
from ds_accel.conformance import Case, cases_of
from ds_accel.contracts import op_named
from ds_cpu._kernels import binding
from ds_cpu._library import best_variant
from support.processes import run_python


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_chain_gives_the_bits_of_its_calls_in_turn(threads, count):
    torch.set_num_threads(count)
    with ops.pin("linear", f"cpu-{best_variant()}"):
        kernel = ops.kernel_for("linear", "cpu", torch.float32)
    states, weight = torch.randn(2, 200, 40, 70), torch.randn(70, 70) / 8
    states[1, 0] = states[0, 0]
    apart, joined = ([kernel.bind(s[n], weight, s[n + 1]) for n in range(199)] for s in states)
    chain = joined[0].chain(joined)
    del joined  # the chain keeps what it needs
    for call in [*apart, chain]:
        call()
    assert torch.equal(states[0], states[1])
    torch.testing.assert_close(
        states[1, -1], states[1, -2] @ weight.T, rtol=1e-3, atol=1e-3 * states[1, -1].abs().max()
    )


def test_scratch_that_cannot_be_had_raises_and_threads_free_theirs():
    done = run_python("""
        import resource, threading, torch
        from ds_accel import get_accelerator, ops
        torch.set_num_threads(1)
        x = torch.ones(32, 2**20)
        out, kernel = torch.zeros(32, 1), ops.kernel_for("linear", "cpu", x.dtype)
        call, used = kernel.bind(x, x[:1], out), get_accelerator("cpu").memory_allocated
        before = used()
        for _ in range(4):
            (thread := threading.Thread(target=call)).start()
            thread.join()
        print(int(out.min()), used() - before < 2 * x.nbytes)
        resource.setrlimit(resource.RLIMIT_AS, (1, -1))
        for attempt in (call, call.chain([call])):
            try:
                attempt()
            except MemoryError as error:
                print("scratch" in str(error))
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    """)
    assert done.stdout.split() == [str(2**20), "True", "True", "True"]


@pytest.mark.skipif(not binding.multiplies_pairs(best_variant()), reason="needs AVX512-BF16")
@pytest.mark.parametrize("op", ["linear", "paged_attention", "gated_experts"])
def test_avx512_as_on_a_processor_without_bf16_instructions(monkeypatch, op):
    monkeypatch.setattr(binding, "multiplies_pairs", lambda variant: False)
    declared, kernel = op_named(op), binding.load(op, None, "avx512")
    monkeypatch.setattr(declared, "select", lambda *request: ("cpu-avx512", kernel))
    for case in cases_of(declared).values():
        case(torch.device("cpu"), torch.bfloat16)


def test_more_tokens_than_the_experts_sort_at_once():
    chosen, op = torch.randint(3, (2100, 2)), op_named("gated_experts")  # some name one twice
    case = Case(chosen=chosen, experts=3, hidden_size=9, inner_size=5)
    with ops.pin(op.name, f"cpu-{best_variant()}"):
        case.run(op, torch.device("cpu"), torch.float32)
