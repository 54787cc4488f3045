# frozen_string_literal: true

require_relative "section"

module Bench
  # What Fiber.group costs, against what one would write without it, both on our Ruby.
  class Groups < Section
    # A workload, the one that it is held against, and the scheduler of both.
    PAIRS = { "group" => %w[ungrouped builtin], "group_install" => %w[thread_join threads] }.freeze

    def rows = PAIRS.keys

    def run(names)
      heading("Operations per second, with Fiber.group and without:", %w[workload rate against rate cost])
      names.each do |workload|
        other = PAIRS.fetch(workload).fetch(0)
        settings = { "ENGINE" => PAIRS.fetch(workload).fetch(1) }
        samples = interleave([workload, other]) { |which| Engines.figures("builtin", ["workloads.rb", which, "0.5"], 5, settings) }.values
        row([workload, rate(samples.fetch(0)), other, rate(samples.fetch(1)), ratio(median(samples.fetch(1)) / median(samples.fetch(0)))])
      end
    end
  end
end
