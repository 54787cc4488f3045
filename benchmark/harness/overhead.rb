# frozen_string_literal: true

require "open3"
require_relative "section"

module Bench
  # What the patches cost a program with no scheduler. These are counts, so the machine need not be quiet.
  class Overhead < Section
    def run(_names)
      heading("Instructions per operation with no scheduler:", %w[workload stock patched change])
      %w[io buffered_io queue mutex fiber_switch fiber_start].each do |workload|
        runs = %w[stock ruby].map { |ruby| Thread.new { (instructions(ruby, workload, 110_000) - instructions(ruby, workload, 10_000)) / 100_000.0 } }
        costs = runs.map(&:value)
        row([workload, *costs.map(&:round), format("%+.1f%%", ((costs.fetch(1) / costs.fetch(0)) - 1) * 100)])
      end
    end

    private

    def instructions(ruby, workload, count)
      command = ["valgrind", "--tool=callgrind", "--callgrind-out-file=#{File::NULL}", "#{Engines::BUILD}/#{ruby}/bin/ruby", "--disable-gems"]
      Open3.capture2e(*command, "#{Engines::ROOT}/benchmark/overhead.rb", workload, count.to_s).first[/Collected : (\d+)/, 1].to_i
    end
  end
end
