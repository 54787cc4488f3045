# shellcheck shell=bash
# Sourced by the other tools, which all work from the project's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# CRuby's build must not inherit our make's variables, nor a bundle's.
unset MAKEFLAGS MFLAGS MAKELEVEL RUBYOPT BUNDLE_GEMFILE
make=$(command -v gmake || echo make)

die() {
  printf '%s\n' "$@" >&2
  exit 1
}

parallel_make() {
  "$make" -j"$(getconf _NPROCESSORS_ONLN)" "$@"
}

# step TITLE COMMAND...: runs COMMAND into a log. Shows the log's last line
# every 15 seconds, and its end if COMMAND fails.
step() {
  local title=$1 log pid ticks=0
  shift
  log=build/log/${title//[^A-Za-z0-9]/-}.log
  mkdir -p build/log
  echo "==> $title"
  "$@" >"$log" 2>&1 </dev/null &
  pid=$!
  # A background command ignores Ctrl-C, so pass it on.
  trap 'trap - INT; kill 0' INT
  while kill -0 "$pid" 2>/dev/null; do
    sleep 0.1
    ((++ticks % 150)) || echo "    $((ticks / 10)) s: $(tail -n 1 "$log" | cut -c1-70)"
  done
  trap - INT
  wait "$pid" || die "$(tail -n 40 "$log")" "" "Failed: $title. The whole log is $log"
}

# offline COMMAND...: runs COMMAND with only loopback for a network. Needs Linux's user namespaces.
offline() {
  unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' - "$@"
}

# copy_changed FROM TO: leaves an equal file alone, so that make does too.
copy_changed() {
  cmp -s "$1" "$2" || { mkdir -p "$(dirname "$2")" && cp "$1" "$2"; }
}

# The series' history stays outside the tree: with a .git directory inside,
# CRuby would put our commit in its revision.h.
series_git() {
  git -C build/src --git-dir=../series.git --work-tree=. -c core.autocrlf=false -c commit.gpgsign=false \
    -c core.hooksPath=/dev/null -c gc.auto=0 "$@"
}

# Where the Ruby that is installed in build/NAME is compiled.
tree_of() {
  if [[ $1 == ruby ]]; then echo build/src; else echo "build/$1-src"; fi
}

# conda_environment NAME PACKAGE...: installs conda-forge's packages in build/conda/NAME.
conda_environment() {
  [[ ! -d build/conda/$1/conda-meta ]] || return 0
  command -v micromamba >/dev/null || die "This needs micromamba, to install from conda-forge: ${*:2}"
  step "Installing ${*:2}" micromamba create -y -p "$PWD/build/conda/$1" -c conda-forge "${@:2}"
}

# install_itsi RUBY_PREFIX. Left to itself, RubyGems picks rb_sys 0.9.131, whose own dependency is not to be had.
install_itsi() {
  install_gems "$1" rack 'prism:~>1.4' rb_sys:0.9.130
  install_gems "$1" itsi-server --ignore-dependencies
}

# install_gems RUBY_PREFIX GEM...: installs what $GEM_HOME lacks.
install_gems() {
  step "Installing ${*:2}" "$1/bin/ruby" -rrubygems/gem_runner -e 'Gem::GemRunner.new.run(ARGV)' -- \
    install --no-document --conservative --install-dir "$GEM_HOME" --bindir "$GEM_HOME/bin" "${@:2}"
}
