# The commands are described in README.md and docs/design.md; the work is in tool/.

TESTS = test/fiber
PREFIX = /usr/local
OPERATIONS = 10000000
RUBY = build/ruby/bin/ruby

# Users' values reach the tools as they are, whatever characters they hold.
export RUBY_SOURCE PREFIX TESTS TESTOPTS BENCH OPERATIONS SEED

.NOTPARALLEL:
.PHONY: all run test test-all test-libraries stress sanitize lint bench bench-series install dist patches clean \
	check-patches check-portability check-series check-upstream

all:
	@tool/build ruby

run: all
	@$(RUBY) sample/overlap.rb

test: all
	@tool/test

test-all: all
	@tool/test fiber

stress: all
	@$(RUBY) test/fiber/builtin/stress.rb "$$OPERATIONS" $$SEED

test-libraries sanitize lint bench bench-series check-portability check-series check-upstream: all
	@tool/$@

install: all
	@tool/install

dist: check-patches
	@tool/dist

patches check-patches:
	@tool/packages build && tool/source && tool/series $(if $(filter patches,$@),export,check)

clean:
	rm -rf build
