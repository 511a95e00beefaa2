# Every target does its own set-up, and caches it. See CONTRIBUTING.md.
.DEFAULT_GOAL := help
.PHONY: help demo test lint unit integration e2e chaos recipes upgrade release-check compat gpu bench generate lock cluster cluster-down machine tools venv helm images other-torch
# .venv is installed without bytecode, so with this set, every Python that a test starts would compile it anew.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
# Runs a command with the downloaded helm, etcd and kube-apiserver on its PATH.
WITH_TOOLS := bash -c 'source hack/lib.sh; exec "$$@"' --
# Runs a command on the local cluster, and stops the cluster afterwards unless it was running before.
WITH_CLUSTER := hack/with-cluster
# Installs Hugging Face's packages, Lightning and s3fs, and names their folder to the command that follows.
WITH_FRAMEWORKS := frameworks=$$(hack/setup recipes $(RELEASES)) && FRAMEWORKS=$$frameworks
# Does the same for the simulated GPUs, and for the oldest supported Python and torch.
WITH_OTHER_TORCH := SIMULATED_GPUS=$$(hack/setup gpus) && OLDEST_PYTHON=$$(hack/setup oldest) && export SIMULATED_GPUS OLDEST_PYTHON &&
# The commit of the last release, which `make upgrade` starts from and `make bench` compares with.
RELEASE := 4d542fde82657aab83df6ab613b828c8f9e65a7d
IN_PARALLEL := --numprocesses 3 --dist loadgroup

help:
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' Makefile | expand -t 15

demo: images ## Train a real job on a local cluster, as it shrinks, loses a node and grows
	@$(WITH_CLUSTER) python3 hack/demo.py $(ARGS)

test: machine ## Lint, types and every test tier
	@$(MAKE) --no-print-directory --jobs=2 images lint other-torch
	@$(WITH_OTHER_TORCH) $(WITH_FRAMEWORKS) $(WITH_CLUSTER) $(BIN)/pytest $(IN_PARALLEL) $(ARGS)

lint: helm ## ruff, mypy, import-linter and helm lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	.venv/helm/bin/helm lint --strict charts/elasticjob

unit: venv ## The pure rules
	$(BIN)/pytest --numprocesses auto --dist worksteal tests/unit $(ARGS)

integration: tools venv ## Wiring, against a real API server and etcd
	@$(WITH_OTHER_TORCH) $(WITH_FRAMEWORKS) $(WITH_TOOLS) $(BIN)/pytest tests/integration $(ARGS)

e2e: images venv ## The promises, on real nodes
	@$(WITH_FRAMEWORKS) $(WITH_CLUSTER) $(BIN)/pytest $(IN_PARALLEL) tests/e2e $(ARGS)

chaos: images venv ## Random faults against jobs of the library, then of the frameworks; FAULTS=200 and SEED=1 can be set
	@$(WITH_FRAMEWORKS) CHAOS_ALL_JOBS=1 CHAOS_FAULTS=$(or $(FAULTS),200) CHAOS_SEED=$(or $(SEED),1) \
		$(WITH_CLUSTER) $(BIN)/pytest --capture=no tests/e2e/test_chaos.py $(ARGS)

recipes: images venv ## The frameworks through changes, rehearsals and the tutorial; RELEASES=older takes those of a year ago
	@hack/setup recipes trackers >/dev/null  # a test can't fetch them, since it resolves no names
	@$(WITH_OTHER_TORCH) $(WITH_FRAMEWORKS) $(WITH_CLUSTER) $(BIN)/pytest tests/recipes $(ARGS)

upgrade: images venv ## Jobs of the last release, through `helm upgrade` to this tree
	@$(WITH_FRAMEWORKS) RELEASE=$(RELEASE) $(WITH_CLUSTER) $(BIN)/pytest tests/upgrade \
		tests/unit/training/test_runner.py::test_a_checkpoint_of_version_1_opens_whole $(ARGS)

release-check: images venv ## The release's script on HEAD, against a registry on loopback
	@tools=$$(hack/setup release) && RELEASE_TOOLS=$$tools $(WITH_TOOLS) $(BIN)/pytest tests/release $(ARGS)

compat: tools venv ## The agent's and the library's tests on the oldest and the newest supported Python and torch
	@$(WITH_FRAMEWORKS) hack/compat $(ARGS)

gpu: ## The library and the frameworks on CUDA and NCCL; it needs one GPU, and installs nothing
	@hack/gpu $(ARGS)

bench: images venv ## The benchmarks, against their accepted ratios
	@$(WITH_OTHER_TORCH) $(WITH_FRAMEWORKS) RELEASE=$(RELEASE) $(WITH_CLUSTER) $(BIN)/python -m benchmarks $(ARGS)

cluster: images venv ## Start the local cluster with the chart installed, and write .cluster/env
	@hack/cluster up
	@hack/deploy

cluster-down: ## Stop the local cluster
	@hack/cluster down

generate: venv ## Write the CRD and the API reference from the models
	$(BIN)/python -m hack.generate

lock: ## Pin the dependencies anew; needs uv
	uv pip compile pyproject.toml -q --python-version 3.11 --no-header --no-annotate --extra operator --generate-hashes -o requirements/operator.txt
	uv pip compile pyproject.toml -q --python-version 3.11 --no-header --no-annotate --extra operator --group dev -c requirements/operator.txt -o requirements/dev.txt
	grep -v dateutil requirements/dev.txt | uv pip compile -q --python-version 3.11 --no-header --no-annotate --group recipes -c - \
		| grep -Ev '^(torch=|triton|nvidia|cuda|numpy)' >requirements/recipes.txt  # the trainer image has its own
	uv pip compile -q --python-version 3.11 --no-header --no-annotate --group recipes-older \
		| grep -Ev '^(torch=|triton|nvidia|cuda|numpy)' >requirements/recipes-older.txt
	uv pip compile -q --python-version 3.11 --no-header --no-annotate --group recipes-trackers -c requirements/recipes.txt \
		| grep -Ev '^(numpy|setuptools)' >requirements/recipes-trackers.txt
	uv pip compile -q --python-version 3.11 --no-header --no-annotate --group torchft \
		| grep -Ev '^(torch=|triton|nvidia|cuda|numpy)' >requirements/torchft.txt

machine:
	@hack/setup machine

tools: machine
	@hack/setup tools

venv:
	@hack/setup venv
	@$(BIN)/python -m compileall -q operator

helm: venv
	@hack/setup helm

other-torch: machine venv
	@$(WITH_OTHER_TORCH) true

images: machine
	@hack/images all
