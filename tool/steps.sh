# shellcheck shell=bash
# Sourced by the tools that build parts of the series, in $tree. Unoptimized, since they build so often.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

tool/packages iproute2 procps
tree=build/${0##*/}-src
rm -rf "$tree"
cp -Rp build/pristine "$tree"

build() {
  [[ -f $tree/Makefile ]] ||
    (cd "$tree" && ./configure --disable-yjit --disable-rjit --disable-install-doc optflags=-O0 debugflags= cflags=-Werror=implicit-function-declaration)
  # An extension's sources are listed when it is configured.
  rm -f "$tree"/ext/-test-/builtin_scheduler/Makefile
  parallel_make -C "$tree" all
}

run_tests() {
  RUBY_TEST_TIMEOUT_SCALE=3 offline "$make" -C "$tree" test-all TESTS="$*" TESTOPTS="-j4 -q --tty=no"
}

# summary TITLE: of the step that had that title.
summary() {
  grep -aE '^[0-9]+ tests, ' "build/log/${1//[^A-Za-z0-9]/-}.log" || echo "It builds, and brings no test file."
}
