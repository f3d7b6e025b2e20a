PYTHON ?= python3
BIN := .venv/bin
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
OLDEST := .venv-oldest
EXTRAS := dev,bench,images,lerobot,llm,metaworld,minari,mlflow,multiagent,optuna,ray,wandb,zarr
# gym-pusht asks for pygame, whose files would overwrite those of the pygame-ce that mpe2 asks for.
PUSHT := --no-deps gym-pusht==0.1.8 pymunk==6.11.1 shapely==2.2.0 opencv-python-headless==4.14.0.94 cffi pycparser
# The quick tests expect a CPU's results. They start many processes, which are quicker with bytecode on disk.
QUICK_ENV := CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE=
QUICK := --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: run install test test-slow test-gpu test-oldest lint bench

run: .venv/core-installed
	$(BIN)/dingen -m serial_pipeline -c cheetah_vel_prompt_dt

install: .venv/extras-installed

test: install
	$(QUICK_ENV) $(BIN)/pytest $(QUICK)

test-slow: install
	$(BIN)/pytest -m 'slow and not gpu'

# It installs nothing, so that it also runs where there is no network.
test-gpu:
	$(GPU_PYTHON) entry/gpu_check.py

# The quick tests, with every dependency at its lower bound in setup.py. The onnx extra's are those of `make test`.
test-oldest:
	$(PYTHON) -m venv $(OLDEST)
	grep -v onnx setup.py | grep -oE '"[^" ]+>=[0-9.]+"' | sed -E 's/"|\[.*\]//g; s/>=/==/' > $(OLDEST)/bounds.txt
	$(OLDEST)/bin/pip install -c $(OLDEST)/bounds.txt -e '.[$(EXTRAS)]'
	$(OLDEST)/bin/pip install --no-deps d4rl==1.1
	$(OLDEST)/bin/pip install $(PUSHT)
	$(QUICK_ENV) $(OLDEST)/bin/pytest $(QUICK) -k 'not onnx'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python benchmarks/prompt_dt.py
	$(BIN)/python benchmarks/metadiffuser.py
	$(BIN)/python benchmarks/offline.py
	$(BIN)/python benchmarks/offline_jax.py
	$(BIN)/python benchmarks/loading.py
	$(BIN)/python benchmarks/cameras.py
	$(BIN)/python benchmarks/distributed.py
	$(BIN)/python benchmarks/dppo.py
	$(BIN)/python benchmarks/sable.py
	$(BIN)/python benchmarks/sebulba.py
	$(BIN)/python benchmarks/grpo.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core-installed: setup.py constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/extras-installed: setup.py constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e '.[$(EXTRAS),onnx]'
	# A test reads this package's table of datasets. Its simulators do not install on a current Python.
	$(BIN)/pip install --no-deps d4rl==1.1
	$(BIN)/pip install $(PUSHT)
	touch $@ .venv/core-installed
