# The commands are described in README.md and docs/design.md; the work is in tool/.

TESTS = test/fiber
PREFIX = /usr/local
OPERATIONS = 10000000
RUBY = build/ruby/bin/ruby
STRESS = $(RUBY) test/fiber/builtin/stress.rb "$$OPERATIONS" $$SEED
FIRST_CORES = puts File.read("/proc/self/status")[/^Cpus_allowed_list:\s*(.*)/, 1].scan(/(\d+)(?:-(\d+))?/) \
	.flat_map { |from, to| [*from.to_i..(to || from).to_i] }.first(ARGV[0].to_i).join(",")

# Users' values reach the tools as they are, whatever characters they hold.
export RUBY_SOURCE PREFIX TESTS TESTOPTS BENCH OPERATIONS SEED MIX PARITY TIME_SLICE PLATFORMS

.NOTPARALLEL:
.PHONY: all run test test-all test-libraries stress sanitize lint bench bench-series install dist patches clean \
	check-extras check-parity check-patches check-platforms check-portability check-series check-upstream

all:
	@tool/build ruby

run: all
	@$(RUBY) sample/overlap.rb

test: all
	@tool/test

test-all: all
	@tool/test fiber

# One core and two show different races. Only Linux has taskset.
stress: all
	@if command -v taskset >/dev/null; then \
		for count in 1 2; do \
			cores=$$($(RUBY) -e '$(FIRST_CORES)' $$count) && echo "==> On cores $$cores" && taskset -c "$$cores" $(STRESS) || exit; \
		done; \
	else $(STRESS); fi

test-libraries sanitize lint bench bench-series check-extras check-parity check-platforms check-portability check-series check-upstream: all
	@tool/$@

install: all
	@tool/install

dist: check-patches
	@tool/dist

patches check-patches:
	@tool/packages build && tool/source && tool/series $(if $(filter patches,$@),export,check)

clean:
	rm -rf build
