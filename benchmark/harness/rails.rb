# frozen_string_literal: true

require_relative "rails_server"
require_relative "section"

module Bench
  # A Rails action that finds a record and renders it as JSON.
  class Rails < Section
    def run(_names)
      heading("A Rails action with one query, on 22 connections:", ["server", "requests per second", "99th percentile", "memory"])
      engines = Engines.chosen(RailsServer::NAMES.keys - ["builtin_offload"])
      RailsServer.open_all(engines, 60 + (24 * ROUNDS)) do |servers|
        rounds = Array.new(ROUNDS * 2) { servers.transform_values { |port, _| Wrk.run(port, RailsServer::NOTE, 22, 1) } }
        engines.each do |engine|
          samples = rounds.filter_map { |round| round[engine] }
          cells = samples.size < rounds.size ? ["fails"] : [rate(samples), "#{median(samples, 1).round(1)} ms", "#{megabytes(servers.fetch(engine).last)} MiB"]
          row([RailsServer::NAMES.fetch(engine), *cells])
        end
      end
    end

    private

    # Pages that Falcon's two processes share count once.
    def megabytes(pid) = Engines.family(pid).sum { |member| File.read("/proc/#{member}/smaps_rollup")[/^Pss:\s*(\d+)/, 1].to_i } / 1024
  end
end
