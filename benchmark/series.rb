# frozen_string_literal: true

# Usage: ruby series.rb [--steps]     (through `make bench-series`)
# Compares the builds before and after each patch in build/steps, interleaved.
# With --steps, only lists the builds that it needs.
require "open3"

# A patch's number, the workload that it is for, and the engine to run that on.
PATCHES = [[11, "held_mutexes", "threads"], [15, "numeric_address", "threads"], [19, "plain_fiber", "threads"], [21, "plain_fiber", "threads"],
           [50, "allocate", "builtin"], [51, "timers", "builtin"], [52, "other_thread_16", "builtin"], [53, "echo_tcp", "builtin"],
           [54, "echo_unix", "builtin"], [55, "echo_tcp", "builtin"], [56, "file_read", "builtin"]].freeze
ROUNDS = Integer(ENV.fetch("ROUNDS", 7))

def rate(step, workload, engine)
  command = ["#{__dir__}/../build/steps/#{step}/bin/ruby", "--yjit", "#{__dir__}/workloads.rb", workload]
  Float(Open3.capture2({ "ENGINE" => engine }, *command).first)
end

if ARGV == ["--steps"]
  puts PATCHES.flat_map { |number, _| [number - 1, number] }.join(" ")
  exit
end

puts "| patch | workload | scheduler | before | after | change |", "| --- | --- | --- | --- | --- | --- |"
PATCHES.each do |number, workload, engine|
  samples = Array.new(ROUNDS) { [number - 1, number].map { |step| rate(step, workload, engine) } }.transpose.map(&:sort)
  medians = samples.map { |rates| rates.fetch(ROUNDS / 2) }
  cells = samples.zip(medians).map { |rates, median| "#{(median / 1e3).round}k ±#{((rates.last - rates.first) * 50 / median).round}%" }
  puts "| #{[number, workload, engine == "builtin" ? engine : "none", *cells, format("%.2fx", medians.last / medians.first)].join(" | ")} |"
end
