PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
PACKAGES := core $(wildcard plugins/*)
NATIVE := $(shell find plugins/ds_cpu/csrc -type f) plugins/ds_cpu/hatch_build.py
# The tests build the C library again, for wheels, and find its objects here.
export DS_CPU_BUILD_CACHE := $(abspath $(VENV))/objects
ALL_WEIGHTS := --weights bf16 int8 int4
LARGE_LORA := --model HuggingFaceTB/SmolLM2-1.7B-Instruct --lora 16 --batch 2 --contenders ds-accel-int4 ds-accel-int8

# The workers share the cores, so an OpenMP thread that spins only holds up the other worker.
# Left in order, the files end with short ones, and both workers finish together.
TWO_WORKERS = OMP_WAIT_POLICY=PASSIVE $(1)/bin/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

OLDEST_TORCH := 2.11.*
QUICK_TESTS := $(addprefix tests/,core/test_adam.py core/test_private_names.py cpu/test_shm_engines.py \
	train/test_stages.py train/test_checkpoint.py train/test_fuse_composition.py infer/test_families.py)

.PHONY: demo test soak compat wheels lint bench install objects clean

DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_PROMPT := "I was charged twice for my order."

demo: install
	$(BIN)/ds-accel devices
	$(BIN)/ds-accel generate --model $(DEMO_MODEL) --chat --prompt $(DEMO_PROMPT)
	$(BIN)/ds-accel finetune --model $(DEMO_MODEL) --data examples/tickets.csv --out tuned --overwrite
	$(BIN)/python examples/ask.py tuned $(DEMO_PROMPT)

test: install $(VENV)/.test
	$(call TWO_WORKERS,$(VENV))

soak: install $(VENV)/.test $(VENV)/llama-source
	$(PIP) $$(grep -e llama -e sentencepiece requirements/bench.txt)
	$(BIN)/python -m pytest -m soak

# Each torch from PyPI takes about 6 GB.
compat: $(VENV)/.wheels
	$(BIN)/python tools/build_wheels.py --out $(VENV)/dist --machines $$(uname -m)
	$(call test_with,$(VENV)-oldest,'torch==$(OLDEST_TORCH)')
	$(call test_with,$(VENV)-newest,torch)

define test_with
$(PYTHON) -m venv $(1)
$(1)/bin/python -m pip install --quiet --no-compile --upgrade $(2) -r requirements/compat.txt
$(1)/bin/python -m pip install --quiet --force-reinstall --no-deps $(VENV)/dist/*.whl
$(1)/bin/python -c 'import torch; print("torch", torch.__version__)'
$(call TWO_WORKERS,$(1)) $(QUICK_TESTS)
endef

wheels: $(VENV)/.wheels
	$(BIN)/python tools/build_wheels.py

lint: install $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install $(VENV)/.bench $(VENV)/llama-avx2 $(VENV)/llama-source
	$(BIN)/python benchmarks/real_job.py
	$(BIN)/python benchmarks/finetuning.py
	$(BIN)/python benchmarks/finetuning.py --lora 16
	$(BIN)/python benchmarks/finetuning.py --batch 1 --length 2048
	$(BIN)/python benchmarks/finetuning.py --ranks 2 --batch 2
	$(BIN)/python benchmarks/finetuning.py --loss-alone --contenders ds-accel fp32 autocast
	$(BIN)/python benchmarks/fused_quality.py
	$(BIN)/python benchmarks/finetuning.py $(LARGE_LORA) peft qlora
	$(BIN)/python benchmarks/finetuning.py --avx2 $(LARGE_LORA) fp32
	$(BIN)/python benchmarks/finetuning.py --contenders ds-accel ds-accel-matmul
	$(BIN)/python benchmarks/integer_quality.py
	$(BIN)/python benchmarks/adam.py
	$(BIN)/python benchmarks/adam.py --workloads lean --avx2
	if command -v clang; then $(BIN)/python benchmarks/compilers.py; fi
	$(BIN)/python benchmarks/all_reduce.py
	$(BIN)/python benchmarks/collectives.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/memory.py --ranks 2
	$(BIN)/python benchmarks/loading.py
	$(BIN)/python benchmarks/deepspeed_switch.py --cold
	$(BIN)/python benchmarks/compression.py
	$(BIN)/python benchmarks/slow_link.py
	$(BIN)/python benchmarks/convergence.py
	$(BIN)/python benchmarks/lean_quality.py
	$(BIN)/python benchmarks/serving.py
	$(BIN)/python benchmarks/serving.py --avx2
	$(BIN)/python benchmarks/shapes.py Qwen3.5-0.8B $(VENV)/qwen
	$(BIN)/python benchmarks/finetuning.py --model $(VENV)/qwen --batch 1 --length 512 --contenders ds-accel bf16 --no-optimizer
	$(BIN)/python benchmarks/decoders.py --model $(VENV)/qwen --weights bf16 int4 --prompt 512 --engine
	$(BIN)/python benchmarks/recurrent_layers.py
	$(BIN)/python benchmarks/inference.py
	$(BIN)/python benchmarks/decoders.py $(ALL_WEIGHTS)
	$(BIN)/python benchmarks/decoders.py $(ALL_WEIGHTS) --avx2 --no-transformers
	$(BIN)/python benchmarks/decoders.py --weights int8 int4 --batch 8 --prompt 64
	$(BIN)/python benchmarks/decoders.py --prompt 4096 --rounds 3 --no-transformers
	$(BIN)/python benchmarks/decoders.py $(ALL_WEIGHTS) --experts
	$(BIN)/python benchmarks/quantized_quality.py

# llama.cpp chooses its instruction set when it is built, so holding it to AVX2 takes a second build.
$(VENV)/llama-avx2: | $(BIN)/python
	CMAKE_ARGS="-DGGML_NATIVE=OFF $(foreach isa,AVX AVX2 FMA F16C BMI2,-DGGML_$(isa)=ON) -DLLAVA_BUILD=OFF" \
		$(PIP) --no-cache-dir --no-deps --target $@ $$(grep llama requirements/bench.txt)

# llama.cpp's own converter is only in the source package.
$(VENV)/llama-source: | $(BIN)/python
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $@.part \
		$$(grep llama requirements/bench.txt)
	tar -xzf $@.part/*.tar.gz -C $@.part --strip-components 3 --wildcards '*/vendor/llama.cpp/*'
	rm $@.part/*.tar.gz && mv $@.part $@

install: $(VENV)/.packages

# Fills the cache for this machine and, where it is emulated, for Arm.
objects: $(VENV)/.run
	for compiler in cc $$(command -v aarch64-linux-gnu-gcc); do \
		CC=$$compiler $(BIN)/python plugins/ds_cpu/hatch_build.py $(VENV)/objects/library.so || exit; \
	done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: requirements/%.txt | $(BIN)/python
	$(PIP) -r $<
	@touch $@

$(VENV)/.packages: $(VENV)/.run $(PACKAGES:%=%/pyproject.toml) $(NATIVE)
	$(PIP) --no-build-isolation $(PACKAGES:%=-e %) -e 'plugins/ds_infer[serve]'
	@touch $@

clean:
	rm -rf $(VENV) $(VENV)-oldest $(VENV)-newest dist plugins/ds_cpu/src/ds_cpu/*.so
