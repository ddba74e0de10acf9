# Each target sets up what it needs in a virtual environment of its own kind.
PYTHON ?= python3
NATIVE := CMakeLists.txt pyproject.toml $(shell find native -type f)
THREADED := tests/store/test_threads.py tests/shared/test_rate_limit.py tests/shared/test_stress.py \
	tests/test_interrupts.py tests/checkpoint/test_resuming.py tests/formats/test_export.py \
	-k "not four_gigabytes"
PARALLEL := --numprocesses 2 --dist worksteal
# Ray's own processes hang with a sanitizer preloaded.
WITHOUT_RAY := --ignore tests/integrations/test_ray.py --ignore tests/test_apex.py
WHEELS ?= build/wheels
# LeRobot needs Python 3.12, and torchcodec needs FFmpeg's libraries, so conda-forge provides both.
CONDA ?= micromamba
LEROBOT_ENV ?= .venv-lerobot
LEROBOT_BASE := python=3.12 pip 'pytorch=2.10.*=cpu*' 'torchvision=*=cpu*' torchcodec
LEROBOT_PYTHON := HF_HUB_OFFLINE=1 $(LEROBOT_ENV)/bin/python

.PHONY: demo test test-data lint sanitize fuzz bench test-lerobot bench-cameras gpu-check gpu-wheels \
	test-nodes docs platforms release-check clean
.SECONDARY:

demo: .venv-demo/.built
	.venv-demo/bin/python examples/quickstart.py $(ARGS)

test: .venv/.built .venv/.pusht
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest $(PARALLEL) $(ARGS)

test-data:
	$(PYTHON) tests/fetch_public_data.py $(ARGS)

lint: .venv/.built
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/clang-format --dry-run --Werror $(filter native/%,$(NATIVE))

sanitize: .venv/.built .venv/.pusht
	.ci/sanitize thread $(THREADED)
	.ci/sanitize address,undefined $(WITHOUT_RAY) $(PARALLEL) $(ARGS)

fuzz: .venv/.built
	for target in checkpoints tables layouts episodes rlds tianshou; do \
		.venv/bin/python tests/fuzz/run.py --target $$target --minutes $(or $(MINUTES),10) || exit; \
	done

bench: .venv-bench/.built
	.venv-bench/bin/python -m benchmarks $(ARGS)

gpu-check:
	.ci/gpu-check $(PYTHON) $(WHEELS) $(or $(RESULTS),gpu-check.txt) $(DEVICE)

gpu-wheels:
	$(PYTHON) -m pip download --quiet --only-binary :all: --dest $(WHEELS) -r requirements/gpu.txt $(ARGS)

test-nodes: .venv/.built
	RAY_CHECKS=two_nodes.py .venv/bin/python -m pytest tests/integrations/test_ray.py $(ARGS)

test-lerobot: build/lerobot/.built
	$(LEROBOT_PYTHON) -m pytest tests/integrations/on_lerobot/check_*.py $(ARGS)

bench-cameras: build/lerobot/.built
	$(LEROBOT_PYTHON) -m benchmarks.cameras $(ARGS)

docs: .venv-docs/.ready
	NO_MKDOCS_2_WARNING=1 .venv-docs/bin/mkdocs $(or $(ARGS),build)

platforms:
	.ci/platforms/run $(ARGS)

release-check:
	.ci/release/check $(or $(PYTHONS),$(PYTHON))

clean:
	rm -rf .venv .venv-demo .venv-docs .venv-bench .venv-gpu .venv-lerobot build quickstart-output

# Its own requirements would overwrite the files of pygame-ce and opencv-python-headless.
.venv/.pusht: .venv/.ready
	.venv/bin/python -m pip install --quiet --no-deps gym-pusht==0.1.8
	touch $@

.venv/.ready: requirements/dev.txt
.venv-demo/.ready: requirements/demo.txt
.venv-bench/.ready: requirements/bench.txt
.venv-docs/.ready: requirements/docs.txt

%/.ready: requirements/build.txt
	test -x $*/bin/python || $(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet $(addprefix -r ,$^)
	touch $@

%/.built: %/.ready $(NATIVE)
	PATH="$(CURDIR)/$*/bin:$$PATH" $*/bin/python -m pip install --quiet --no-build-isolation \
		--no-deps --config-settings=build-dir=build/$* --editable .
	touch $@

$(LEROBOT_ENV)/.ready: requirements/build.txt requirements/lerobot.txt
	test -x $(@D)/bin/python || $(CONDA) create --yes --quiet --prefix $(abspath $(@D)) \
		--override-channels --channel conda-forge $(LEROBOT_BASE)
	$(@D)/bin/python -m pip install --quiet $(addprefix -r ,$^)
	touch $@

build/lerobot/.built: $(LEROBOT_ENV)/.ready $(NATIVE)
	PATH="$(abspath $(<D))/bin:$$PATH" $(<D)/bin/python -m pip install --quiet --no-build-isolation \
		--no-deps --config-settings=build-dir=$(@D) --editable .
	touch $@
