# Every target but gpu-check installs what it needs into .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0
OLDEST_TRITON := triton==3.6.0
# With the older client of the Hub that it needs.
OLDEST_TRANSFORMERS := transformers==5.17.0 'tokenizers<0.24' 'huggingface_hub<2' httpx httpcore
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
NATIVE := $(wildcard csrc/*) CMakeLists.txt
INSTALL := $(BIN)/python -m pip install --quiet

.PHONY: install wheel demo test test-unit test-kernels test-sanitizers test-install test-gpu test-vllm \
	test-sglang test-models test-published test-examples test-gguf test-s3 test-quantized test-deepspeed test-ray \
	test-matrix test-hosts test-nginx test-oldest-triton test-oldest-transformers gpu-check lint format bench

install: $(VENV)/.installed

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip>=25.1'
	$(INSTALL) $(TORCH)
	touch $@

$(VENV)/.installed: $(VENV)/.created pyproject.toml $(NATIVE)
	$(INSTALL) $(TORCH) --editable '.[all]'
	touch $@

$(VENV)/.group-%: $(VENV)/.created pyproject.toml
	$(INSTALL) $(TORCH) --group $*
	touch $@

# A program from conda-forge, in build/conda/NAME/bin. CONDA_NAME may list the packages.
MICROMAMBA ?= micromamba
CONDA_llama.cpp := llama.cpp=*=cpu*

build/conda/%/.installed:
	@command -v $(MICROMAMBA) >/dev/null || { echo "$* comes from conda-forge: install micromamba"; exit 1; }
	rm -rf $(@D)
	$(MICROMAMBA) create --quiet --yes --prefix $(abspath $(@D)) --override-channels \
		--channel conda-forge $(foreach spec,$(or $(CONDA_$*),$*),'$(spec)')
	touch $@

# Wheels that need only glibc 2.28: conda-forge's compiler links against that release, and the C++
# library goes into the engine, hidden from the copy that torch loads. The compiler's specs file
# would add its own folder to the engine's search path for libraries.
CONDA_compiler := gxx_impl_linux-64=14 sysroot_linux-64=2.28
CONDA_python3.11 := python=3.11 pip
CONDA_python3.12 := python=3.12 pip
WHEEL_CXX := $(abspath build/conda/compiler/bin/x86_64-conda-linux-gnu-g++)
WHEEL_LDFLAGS := -static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL

wheel: $(VENV)/.group-wheels $(foreach name,compiler python3.11 python3.12,build/conda/$(name)/.installed)
	sed -i 's/%{!static:-rpath [^}]*}//' $$($(WHEEL_CXX) -print-file-name=specs)
	rm -rf build/wheels dist/shardload-*
	$(BIN)/python -m build --quiet --sdist --outdir dist
	for python in python3.11 python3.12; do \
		CXX=$(WHEEL_CXX) LDFLAGS='$(WHEEL_LDFLAGS)' build/conda/$$python/bin/python -m pip wheel \
			--quiet --no-deps --no-cache-dir --wheel-dir build/wheels dist/shardload-*.tar.gz || exit; \
	done
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --plat manylinux_2_28_x86_64 --only-plat \
		--wheel-dir dist build/wheels/*.whl
	$(BIN)/abi3audit --strict dist/shardload-*-abi3-*.whl

DEV := install $(VENV)/.group-dev

# A rank for each GPU, two at most. With no GPU, two on the CPU.
demo: install
	ranks=$$($(BIN)/python -c 'from torch import cuda; print(min(cuda.device_count(), 2) if cuda.is_available() else 2)') && \
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $$ranks -m shardload \
		generate $(DEMO_MODEL) --prompt 'What is the capital of France?'

test: test-unit test-kernels

test-unit: $(DEV)
	$(BIN)/pytest --ignore tests/integration --ignore tests/loader/transfer/kernels $(ARGS)

test-kernels: $(DEV)
	$(BIN)/pytest tests/loader/transfer/kernels

build/oldest-triton/.installed: $(VENV)/.created
	$(INSTALL) --no-deps --upgrade --target $(@D) $(OLDEST_TRITON)
	touch $@

test-oldest-triton: $(DEV) build/oldest-triton/.installed
	PYTHONPATH=build/oldest-triton $(BIN)/pytest tests/loader/transfer/kernels/test_compiled.py

build/oldest-transformers/.installed: $(VENV)/.created
	$(INSTALL) --no-deps --no-compile --upgrade --target $(@D) $(OLDEST_TRANSFORMERS)
	touch $@

# The newer huggingface_hub in $(VENV) announces a pytest plugin that the older one lacks.
# The old CodeGen cannot run its test's six heads.
test-oldest-transformers: $(DEV) build/oldest-transformers/.installed
	PYTHONPATH=$(abspath build/oldest-transformers) $(BIN)/pytest --disable-plugin-autoload \
		-m 'not hub' -k 'not codegen' \
		tests/parallel/models/test_decoder.py tests/parallel/models/test_config_fields.py \
		tests/parallel/models/general/test_general_models.py tests/loader/plan/test_conversions.py \
		tests/loader/formats/gguf/test_gguf_models.py tests/serving/test_tokenizer.py \
		tests/serving/plugins

build/sanitized/.built: $(VENV)/.group-dev $(NATIVE)
	rm -rf build/sanitized
	$(INSTALL) --no-deps --no-build-isolation --target build/sanitized . \
		-C cmake.define.SHARDLOAD_SANITIZE=ON -C install.strip=false
	touch $@

# Python itself never frees everything, so leaks are not checked.
test-sanitizers: install build/sanitized/.built
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 SHARDLOAD_TEST_ENGINE="$$(echo build/sanitized/shardload/_engine*.so)" \
		$(BIN)/pytest --capture=sys tests/loader/storage/test_engine.py tests/loader/storage/test_formulas.py \
		tests/loader/quant/test_decoding.py

# Every architecture of transformers. ARGS may name some, as in ARGS="gemma3 gpt_oss".
test-models: $(DEV)
	PYTHONPATH=tests/support $(BIN)/python tests/integration/sweep/sweep.py $(ARGS)
	$(if $(ARGS),,$(BIN)/pytest tests/integration/sweep)

test-published: $(DEV)
	$(BIN)/pytest tests/integration/published $(ARGS)

test-examples: $(DEV)
	$(BIN)/pytest tests/integration/examples

test-matrix: $(DEV)
	$(BIN)/pytest tests/integration/matrix $(ARGS)

# Network namespaces are the hosts. Where the system forbids them, -rs shows the reason.
test-hosts: $(DEV)
	$(BIN)/pytest -rs tests/integration/hosts $(ARGS)

# PyPI's torch for Python 3.12 would bring gigabytes of CUDA libraries.
CONDA_torch3.12 := python=3.12 pip pytorch=2.13=cpu_generic*

test-install: $(DEV) wheel build/conda/torch3.12/.installed
	$(BIN)/pytest tests/integration/install

test-gpu: $(DEV)
	$(BIN)/pytest -m gpu tests/gpu

# For machines with no network: it takes $(PYTHON) as it is.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

test-vllm: $(DEV)
	tests/integration/vllm/run $(BIN)/python $(ARGS)

# Only what SGLang needs to build and load models. It goes in front of the packages in $(VENV).
build/sglang/.installed: $(VENV)/.created tests/integration/sglang/requirements.txt
	rm -rf $(@D)
	$(INSTALL) --no-deps --no-compile --target $(@D) -r tests/integration/sglang/requirements.txt
	touch $@

test-sglang: $(DEV) build/sglang/.installed
	SHARDLOAD_TEST_SGLANG=1 $(BIN)/pytest --confcutdir tests/integration/sglang tests/integration/sglang $(ARGS)

test-gguf: $(DEV) build/conda/llama.cpp/.installed
	LLAMA_CPP_BIN=build/conda/llama.cpp/bin $(BIN)/pytest tests/integration/llama_cpp

# Apart from $(VENV), where peft, diffusers and transformers would find and import them.
build/quantizers/.installed build/deepspeed/.installed build/ray/.installed: \
		build/%/.installed: $(VENV)/.group-dev
	rm -rf $(@D)
	$(INSTALL) --prefix $(@D) --no-warn-script-location $(TORCH) --group $*
	touch $@

test-quantized: $(DEV) build/quantizers/.installed
	PYTHONPATH="$$(echo build/quantizers/lib/python*/site-packages)" HF_HUB_OFFLINE=1 \
		$(BIN)/pytest tests/integration/quantized

test-deepspeed: $(DEV) build/deepspeed/.installed
	PYTHONPATH="$$(echo build/deepspeed/lib/python*/site-packages)" DS_ACCELERATOR=cpu \
		TORCHDYNAMO_DISABLE=1 $(BIN)/pytest tests/integration/deepspeed_saves

test-ray: $(DEV) build/ray/.installed
	PYTHONPATH="$$(echo $(abspath build/ray)/lib/python*/site-packages)" $(BIN)/pytest tests/integration/ray_actors

test-s3: $(DEV) build/conda/minio-server/.installed
	$(BIN)/pytest tests/integration/minio

test-nginx: $(DEV)
	$(BIN)/pytest tests/integration/nginx

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror csrc/*

format: $(DEV)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i csrc/*

bench: $(DEV) $(VENV)/.group-peers
	-$(MAKE) build/conda/minio-server/.installed
	$(BIN)/python -m benchmarks $(ARGS)
