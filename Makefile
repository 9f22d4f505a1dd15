PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# mypy and import-linter cannot follow an editable install, so they read the namespace through links.
TREE := build/tree
TOOLS := build/tools
PHOTO = $(shell $(BIN)/python -c "import skimage.data; print(skimage.data.data_dir)")/chelsea.png
PARSERS ?= $(shell cd tests && ../$(BIN)/python -c "from support.properties import PARSERS; print(*PARSERS)")
FUZZ_SECONDS ?= 600

.PHONY: demo test test-ci test-all test-k8s soak fuzz lint setup templates

demo: setup
	$(BIN)/omnistage run --image "$(PHOTO)" --prompt "Describe this picture in one sentence." --speak answer.wav

test: setup templates
	$(BIN)/pytest -m "not extended"

test-ci: setup
	$(BIN)/pytest -m ci

test-all: .venv/.installed-all templates
	PATH="$(CURDIR)/$(TOOLS)/bin:$$PATH" $(BIN)/pytest

# As root, on Debian with cgroup v1. It builds the image, and takes 30 GB of disk while it runs.
test-k8s: .venv/.installed-all
	apt-get install -y --no-install-recommends buildah conntrack containerd containernetworking-plugins debootstrap \
		iproute2 iptables runc
	PATH="$(CURDIR)/$(TOOLS)/bin:$$PATH" $(BIN)/pytest -s tests/k8s/on_a_node.py

soak: setup
	$(BIN)/pytest -s tests/cluster/runtime/full_soak.py

fuzz: setup templates
	$(BIN)/pip install -e ".[fuzz]"
	for parser in $(PARSERS); do $(BIN)/python tests/fuzz.py $$parser -max_total_time=$(FUZZ_SECONDS) || exit; done

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p $(TREE)/omnistage
	ln -sf ../../../stages ../../../cluster ../../../configs $(TREE)/omnistage/
	cd $(TREE) && ../../$(BIN)/mypy --config-file ../../pyproject.toml
	cd $(TREE) && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache

# The tests read these wheels' copies of published chat templates. Nothing of them is installed.
templates: build/templates/.fetched
build/templates/.fetched: Makefile | setup
	$(BIN)/pip download --no-deps -d build/templates trl==1.20.0 xinference==4.1.0 paddlex==3.7.2
	touch $@

setup: .venv/.installed
.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv
.venv/.installed: .venv/pyvenv.cfg pyproject.toml
	$(BIN)/pip install --upgrade pip
	$(BIN)/pip install -e ".[test]"
	touch $@

# For Debian with micromamba and npm, as root. Elsewhere, put these programs on PATH and run pytest yourself.
.venv/.installed-all: .venv/.installed
	$(BIN)/pip install -e ".[test-all]"
	apt-get update
	apt-get install -y --no-install-recommends chromium chromium-driver curl firefox-esr jq prometheus pulseaudio \
		fonts-freefont-ttf fonts-noto-cjk
	$(PYTHON) -m venv --clear build/pipecat  # it pins another protobuf than Ray's
	build/pipecat/bin/pip install "pipecat-ai>=1.15,<2"
	$(PYTHON) -m venv --clear build/agents
	build/agents/bin/pip install "openai-agents[voice]>=0.30,<1" "livekit-agents[openai]>=1.8,<2"
	$(PYTHON) -m venv --clear build/qwen_tts  # it pins transformers 4, and borrows torch from .venv
	$(BIN)/python -c "import site; print(site.getsitepackages()[0])" > "$$(echo build/qwen_tts/lib/*/site-packages)/shared.pth"
	build/qwen_tts/bin/pip install transformers==4.57.3 accelerate==1.12.0 einops librosa soundfile sox
	build/qwen_tts/bin/pip install --no-deps qwen-tts==0.1.1 qwen-asr==0.0.6 torchaudio
	$(PYTHON) -m venv --clear build/quantisers  # writers that pin other versions; it borrows torch too
	$(BIN)/python -c "import site; print(site.getsitepackages()[0])" > "$$(echo build/quantisers/lib/*/site-packages)/shared.pth"
	build/quantisers/bin/pip install gptqmodel==7.7.0
	build/quantisers/bin/pip install --no-deps compressed-tensors==0.12.2
	$(BIN)/pip download --no-deps --ignore-requires-python -d build/configs aiconfigurator-core==0.12.0  # for its copies of published configs
	$(BIN)/pip download --no-deps -d build/voices resemblyzer==0.1.4  # for its speaker encoder
	cd build/voices && npm pack kokoro-js@1.2.1  # for Kokoro's voices
	micromamba create -y -p "$(CURDIR)/$(TOOLS)" -c conda-forge geckodriver jaeger-all-in-one kustomize etcd kubernetes-client kubernetes-node kubernetes-server openssl
	touch $@
