# frozen_string_literal: true

# Usage: [ENGINES="NAME..."] [ROUNDS=3] ruby run.rb [NAME...]     (through `make bench BENCH="NAME..."`)
# Measures the engines and prints Markdown tables. A name is a section, or one of its rows.
# docs/performance.md has the method.
require_relative "harness/groups"
require_relative "harness/http"
require_relative "harness/light"
require_relative "harness/overhead"
require_relative "harness/programs"
require_relative "harness/rails"
require_relative "harness/scale"
require_relative "harness/tail"
require_relative "harness/workloads"

sections = [
  Bench::Tail, Bench::Programs, Bench::Rails, Bench::Light, Bench::Scale, Bench::Workloads, Bench::Groups, Bench::HTTP, Bench::Overhead
].map(&:new)
known = sections.flat_map { |section| [section.name, *section.rows] }
abort "No such benchmark: #{(ARGV - known).join(" ")}. There are: #{known.join(" ")}" if (ARGV - known).any?
unknown = Bench::Engines::CHOSEN - Bench::Engines::ALL.keys
abort "No such engine: #{unknown.join(" ")}. There are: #{Bench::Engines::ALL.keys.join(" ")}" if unknown.any?

$stdout.sync = true
Process.setrlimit(:NOFILE, Process.getrlimit(:NOFILE).last)
sections.each do |section|
  whole = ARGV.empty? || ARGV.include?(section.name)
  next unless whole || ARGV.intersect?(section.rows)

  start = Time.now
  section.run(whole ? section.rows : section.rows & ARGV)
  warn "(#{section.name} took #{(Time.now - start).round} s)"
end
