# frozen_string_literal: true

# Usage: ruby tool/check_layers.rb
# Fails if a file in scheduler/ uses what its part may not. A part is a layer, or a folder of
# scheduler/extra/; docs/design.md has the picture. It needs the headers in build/src.
#
# The C compiler checks each part of scheduler_builtin.c alone. The text is searched for what a
# compiler would let by: other systems' code, files that CRuby's own include, and names that a
# part has declared for itself or has found in internal/scheduler_builtin.h.

require "open3"
require "tmpdir"

abort "Run this from the project's root, after make." unless File.exist?("build/src/scheduler_builtin.c") && Dir.exist?("scheduler")

# These use no other part. Each of the rest may use those before it.
FOUNDATIONS = %w[backend pool vm].freeze
LAYERS = (FOUNDATIONS + %w[core io blocking api]).freeze
UNIT = File.read("build/src/scheduler_builtin.c").scan(%r{^#include "(scheduler/.+/.+)"}).flatten.compact.freeze

DEFINITION = /^(\w+)\(|^# *define (\w+)|^((?:struct|enum) \w+) \{|^(?!extern|typedef)\w[\w *]*[ *](\w+)(?:\[\w*\])?(?: =|;)/
NAME = /(?:struct|enum) \w+|(?<![.\w])(?<!->)\w+/
VM_FILE = %r{^scheduler/vm/|_vm\.[ch]$}

def part_of(path) = path[%r{\Ascheduler/((?:extra/)?[^/]+)/}, 1] || path
def header_of(part) = "scheduler/#{part}/#{File.basename(part)}.h"

# Without comments, strings, and the declarations that only make a pointer to a struct possible.
def code_of(path) = File.read(path).gsub(%r{/\*.*?\*/|//[^\n]*|"(?:[^"\\\n]|\\.)*"|^struct \w+;}m, "")
def names_in(code) = code.gsub(/struct \w+ \*/, "").scan(NAME).flatten.compact.uniq

PARTS = (LAYERS + UNIT.map { |path| part_of(path) }).uniq.freeze
SOURCES = Dir["scheduler/*/**/*.[ch]"].to_h { |path| [path, code_of(path)] }.freeze

def parts_below(part) = FOUNDATIONS.include?(part) ? [] : PARTS.take_while { |other| other != part }
def files_of(part) = SOURCES.keys.select { |path| part_of(path) == part }

def includes_of(path)
  names = File.read(path).scan(/^\s*#\s*include\s*["<](.+?)[">]/).flatten.compact
  paths = names.flat_map { |name| [File.expand_path(name), File.expand_path(name, File.dirname(path))] }
  paths.map { |found| found.delete_prefix("#{Dir.pwd}/") } & SOURCES.keys
end

# Those of the layers below it, and of the earlier extras that it includes.
def headers_for(part)
  included = files_of(part).flat_map { |path| includes_of(path) }
  parts_below(part).select { |other| LAYERS.include?(other) || included.include?(header_of(other)) }.map { |other| header_of(other) }
end

# The macros of the header through which CRuby calls us, and the names in each.
MACROS = code_of("build/src/internal/scheduler_builtin.h").lines.grep(/^#define/).to_h { |line| [line[/ (\w+)/, 1].to_s, names_in(line)] }.freeze

def with_expansions(names)
  more = names | names.flat_map { |name| MACROS.fetch(name, []) }
  more == names ? names : with_expansions(more)
end

def definitions_of(part) = files_of(part).flat_map { |path| SOURCES.fetch(path).scan(DEFINITION).flatten.compact }

HOMES = PARTS.flat_map { |part| definitions_of(part).product([part]) }.to_h.freeze

def text_faults(part)
  headers = headers_for(part)
  allowed = definitions_of(part) + headers.flat_map { |header| names_in(SOURCES.fetch(header)) }

  files_of(part).flat_map do |path|
    code = SOURCES.fetch(path)
    foreign = (with_expansions(names_in(code)) - allowed) & HOMES.keys
    faults = foreign.map { |name| "#{path} uses #{name}, of #{HOMES.fetch(name)}/" }
    faults += (includes_of(path) - files_of(part) - headers).map { |file| "#{path} includes #{file}" }
    faults << "#{path} reads a field of a thread or an execution context" if code.match?(/\b(?:th|ec)->/) && !path.match?(VM_FILE)
    faults << "#{path} mentions VALUE" if code.match?(/\bVALUE\b/) && %w[backend pool].include?(part)
    faults
  end
end

# With their fields deprecated, the compiler names each use of one, whatever the pointer is called.
def marked_vm_core
  structs = /^(?:typedef )?struct rb_(?:thread|execution_context)_struct \{.*?^\}/m
  text = File.read("build/src/vm_core.h")
  abort "vm_core.h does not define the thread and the execution context as it used to." unless text.scan(structs).size == 2
  text.gsub(structs) { |body| body.gsub(";", " __attribute__((deprecated));") }
end

# A line that only uses one of the VM's macros does not name the field, and is in order.
def field_faults(warnings)
  warnings.scan(%r{(scheduler/\S+?):(\d+):\d+: warning: \W+(\w+)\W+ is deprecated}).filter_map do |match|
    path, number, field = Array(match).map(&:to_s)
    next if path.to_s.match?(VM_FILE) || !File.readlines(path.to_s).fetch(number.to_i - 1).match?(/(?:->|\.)#{field}\b/)

    "#{path}:#{number} reads #{field}, a field of a thread or an execution context"
  end
end

def compiler_faults(part, scratch)
  files = ["ruby/internal/config.h", "internal.h", "marked_vm_core.h", "internal/scheduler_builtin.h", "scheduler/prelude.h"] +
          LAYERS.take_while { |layer| layer != part }.map { |layer| header_of(layer) } + UNIT.select { |path| part_of(path) == part }
  folders = [scratch] + Dir["build/src/.ext/include/*-*"] + %w[build/src/include build/src build/src/prism]
  output, status = Open3.capture2e({ "LC_ALL" => "C" }, "cc", "-fsyntax-only", "-Werror=implicit-function-declaration", "-DRUBY_EXPORT",
                                   "-I.", *folders.flat_map { |folder| ["-isystem", folder] }, "-x", "c", "-",
                                   stdin_data: files.map { |file| "#include <#{file}>\n" }.join)
  errors = output.lines(chomp: true).grep(/error: /)
  errors << "#{part}/ does not compile alone:\n#{output}" if errors.empty? && !status.success?
  errors + field_faults(output)
end

faults = SOURCES.keys.reject { |path| PARTS.include?(part_of(path)) }.map { |path| "#{path} is in no part of scheduler_builtin.c" }
faults += PARTS.flat_map { |part| text_faults(part) }
# Few programs use every extra at once, so no test would find this.
SOURCES.values.join.scan(/(?:observe|change)\(s, (MOMENT_\w+)/).flatten.tally.each do |moment, count|
  faults << "#{moment} has more observers than MOST_OBSERVERS" if count > SOURCES.fetch("scheduler/core/private.h")[/MOST_OBSERVERS (\d+)/, 1].to_i
end
Dir.mktmpdir do |folder|
  File.write("#{folder}/marked_vm_core.h", marked_vm_core)
  faults += (PARTS - FOUNDATIONS).flat_map { |part| compiler_faults(part, folder) }
end

abort faults.uniq.join("\n") if faults.any?
puts "#{SOURCES.size} files in #{PARTS.size} parts keep to their layers."
