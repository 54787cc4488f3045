# frozen_string_literal: true

require_relative "section"

module Bench
  # Memory and speed with very many fibers.
  class Scale < Section
    def run(_names)
      heading("Asked for 250,000 parked fibers:", ["engine", "parked", "KiB each", "of which page tables", "still held afterwards"])
      Engines.chosen(%w[builtin async_epoll]).each do |engine|
        sample = Engines.figures(engine, %w[scale.rb 250000], 120)
        row([engine, *(sample ? [sample.fetch(0).to_i, sample.fetch(1).round(1), sample.fetch(2).round(1), "#{sample.fetch(3).round}%"] : ["fails"])])
      end
      counts = %w[100 1000 10000 100000]
      heading("Nanoseconds per operation on builtin, by number of fibers:", ["workload", *counts])
      %w[sleep_zero expiring beside].each do |workload|
        samples = counts.map { |count| Engines.figures("builtin", ["workloads.rb", "#{workload}:#{count}", "0.5"], 120) }
        row([workload, *samples.map { |rates| rates ? (1e9 / rates.fetch(0)).round : "fails" }])
      end
    end
  end
end
