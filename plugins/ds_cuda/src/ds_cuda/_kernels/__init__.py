"""Triton source. Each kernel serves fp32, bf16 and fp16, and computes in fp32."""
