# A thin front for the presets in CMakePresets.json.
# BACKSPOOL_CUDA and its like are AUTO, ON or OFF, as in `make BACKSPOOL_CUDA=OFF`.
PREFIX ?= /usr/local
PARTS := BACKSPOOL_BINDINGS BACKSPOOL_CUDA BACKSPOOL_GRAMMAR BACKSPOOL_HIP BACKSPOOL_MPI BACKSPOOL_PARQUET BACKSPOOL_XRT
JOBS ?= $(shell nproc)

SWITCHES = $(foreach part,$(PARTS),-D$(part)=$(or $($(part)),AUTO)) $(CMAKE_ARGS)
configure = cmake --preset $(1) $(SWITCHES)
build = cmake --build --preset $(1) --parallel $(JOBS)

.PHONY: all demo test-programs test debug asan install package clean

all:
	$(call configure,release)
	$(call build,release) --target program

# GPU code and XGrammar take minutes to compile, and the demo needs neither.
demo: BACKSPOOL_CUDA ?= $(if $(wildcard /dev/nvidiactl /dev/dxg),AUTO,OFF)
demo: BACKSPOOL_HIP ?= $(if $(wildcard /dev/kfd),AUTO,OFF)
demo: BACKSPOOL_GRAMMAR ?= OFF
demo:
	@scripts/install_packages.sh build
	$(call configure,release)
	$(call build,release) --target program
	build/backspool train configs/demo.yaml --overwrite
	build/backspool sample -m out/demo -p 'The ' -k 400

test-programs:
	@scripts/install_packages.sh build test
	$(call configure,release) -DBACKSPOOL_TESTS=ON
	$(call build,release)

test: test-programs
	ctest --preset release

asan: BACKSPOOL_BINDINGS ?= OFF
asan: BACKSPOOL_CUDA ?= OFF
asan: BACKSPOOL_HIP ?= OFF
debug asan:
	$(call configure,$@)
	$(call build,$@)

install: all
	cmake --install build --prefix "$(PREFIX)"

package: all
	cd build && cpack

clean:
	rm -rf build build-debug build-asan build-fuzz build-lint
