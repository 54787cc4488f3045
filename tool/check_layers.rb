# frozen_string_literal: true

# Usage: ruby tool/check_layers.rb
# Fails if a file in scheduler/ uses what its layer may not. docs/design.md has the picture.

# The first three stand alone. Each of the others may use all before it.
LAYERS = %w[backend pool vm core io blocking api].freeze

# What only the files named may mention.
OWNERS = {
  /\b(?:th|ec|thread)->/ => %r{/vm/},
  /->phase\b/ => %r{/api/phase\.c},
  /\bVALUE\b|\brb_thread_t\b/ => %r{/(?:vm|core|io|blocking|api)/}
}.freeze

DEFINITION = /^(\w+)\(|^# *define (\w+)|^(?:struct|enum) (\w+) \{|^    ([A-Z][A-Z_]+),/

def code_of(path) = File.read(path).gsub(%r{/\*.*?\*/|"(?:[^"\\]|\\.)*"}m, "")
def layer_of(path) = path.split("/").fetch(1)

sources = Dir["scheduler/*/*.[ch]"].to_h { |path| [path, code_of(path)] }
abort "No sources: run this from the project's root." if sources.empty?

homes = sources.flat_map { |path, code| code.scan(DEFINITION).flatten.compact.map { |name| [name, layer_of(path)] } }
               .group_by(&:first).transform_values { |pairs| pairs.map(&:last) }

faults = sources.flat_map do |path, code|
  rank = LAYERS.index(layer_of(path)) || abort("#{path} is in no known layer")
  allowed = rank < 3 ? [layer_of(path)] : LAYERS.first(rank + 1)
  # A pointer to a struct needs nothing of its layer. vm/ is compiled into CRuby's files, and enters by their seam.
  code = code.gsub(/struct \w+( \*|;)/, "")
  code = code.gsub(/rb_builtin_scheduler_\w+/, "") if layer_of(path) == "vm"
  used = code.scan(/(?:struct|enum) (\w+)|(?<![.>\w])(\w+)\(|\b([A-Z][A-Z_]+)\b/).flatten.compact.uniq
  included = File.read(path).scan(%r{^# *include "scheduler/(\w+)/}).flatten

  used.select { |name| homes.key?(name) && !homes.fetch(name).intersect?(allowed) }.map { |name| "#{path} uses #{name}, of #{homes.fetch(name).first}/" } +
    (included - allowed).map { |layer| "#{path} includes a file of #{layer}/" } +
    OWNERS.filter_map { |pattern, owner| "#{path} may not mention #{code[pattern]}" if code.match?(pattern) && !path.match?(owner) }
end

abort faults.join("\n") if faults.any?
puts "#{sources.size} files keep to their layers."
