# Short ways to the CMake build. Each target first installs the packages that it lacks, saying so.
JOBS ?= $(shell nproc 2>/dev/null || echo 2)
# Flags for the daemon: make run FLAGS="--listen 127.0.0.1:9000"
FLAGS ?=
FUZZ_SECONDS ?= 600

VENV := build/venv
PYTEST := $(VENV)/bin/python -m pytest -q
CHECKED := -DQUANTD_TESTS=ON -DQUANTD_WERROR=ON
MAKEFLAGS += --no-print-directory

.NOTPARALLEL:
.PHONY: run quantd test test-release test-address test-thread test-page test-kernels test-peers test-deploy lint openapi package \
	test-install fuzz clean bench bench-models test-tools checked-build

run: quantd
	exec build/quantd $(FLAGS)

quantd:
	@scripts/packages --install build
	cmake -S . -B build --log-level=WARNING
	cmake --build build --target quantd -j $(JOBS)

test: test-release test-address test-thread

test-tools:
	@scripts/packages --install build test
	@$(MAKE) -s $(VENV)/installed

$(VENV)/installed: tests/requirements.txt
	echo "Installing the Python test tools into $(VENV)"
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --requirement $<
	touch $@

checked-build: test-tools
	cmake -S . -B build --log-level=WARNING $(CHECKED) -DQUANTD_BENCH=ON
	cmake --build build -j $(JOBS)

test-release: checked-build
	ctest --test-dir build --output-on-failure --no-tests=error
	$(PYTEST) tests/e2e tests/conformance tests/compatibility tests/abi tests/client tests/docs tests/openapi tests/robustness

test-address: test-tools
	cmake -S . -B build-asan --log-level=WARNING $(CHECKED) -DQUANTD_SANITIZE=address
	cmake --build build-asan -j $(JOBS)
	ctest --test-dir build-asan --output-on-failure --no-tests=error
	TEST_BINARY=build-asan/quantd $(PYTEST) -m "not large" tests/e2e tests/conformance

# Criterion cannot start under ThreadSanitizer, so it watches the daemon alone.
test-thread: test-tools
	cmake -S . -B build-tsan --log-level=WARNING -DQUANTD_SANITIZE=thread
	cmake --build build-tsan --target quantd -j $(JOBS)
	TEST_BINARY=build-tsan/quantd $(PYTEST) -m "concurrent and not large" tests/e2e

test-page: test-tools quantd
	@scripts/packages --install page
	$(PYTEST) tests/page

# Checks under emulation the kernel tables that this CPU may be unable to run.
test-kernels:
	@scripts/packages --install build kernels
	scripts/test-kernels

test-peers: test-tools quantd
	UV=$(VENV)/bin/uv scripts/test-peers $(PEERS)

test-deploy: test-tools quantd
	@scripts/packages --install deploy
	scripts/test-deploy

# Sections and options for scripts/bench: make bench BENCH="requests --write"
bench: test-tools quantd
	@scripts/packages --install bench
	cmake -S . -B build --log-level=WARNING -DQUANTD_BENCH=ON
	cmake --build build --target bench_kernels bench_sink -j $(JOBS)
	UV=$(VENV)/bin/uv scripts/bench $(BENCH)

# Ways and options for scripts/bench-models: make bench-models BENCH="quantd gptq --keep build/models"
bench-models: test-tools quantd
	@scripts/packages --install models
	UV=$(VENV)/bin/uv scripts/bench-models $(BENCH)

lint: checked-build
	@scripts/packages --install lint
	scripts/lint

# Run this after a change to a route's declaration, or to tools/openapi.
openapi: checked-build
	build/tools/describe_routes | python3 tools/openapi/generate.py > build/openapi.json
	mv build/openapi.json api/openapi.json

# A .deb and the client's wheel, in build/packages.
package: test-tools quantd
	@scripts/packages --install package
	rm -rf build/packages
	cmake --build build -j $(JOBS)
	cpack --config build/CPackConfig.cmake -B build/packages
	$(VENV)/bin/pip wheel --quiet --no-deps --wheel-dir build/packages ./clients/python

test-install: package
	$(PYTEST) tests/install

fuzz:
	@scripts/packages --install build test fuzz
	scripts/fuzz $(FUZZ_SECONDS)

clean:
	rm -rf build build-asan build-tsan build-fuzz
