# frozen_string_literal: true

require_relative "rails_server"
require_relative "section"

module Bench
  # A Rails action that finds a record and renders it as JSON.
  class Rails < Section
    def run(_names)
      heading("A Rails action with one query, on 22 connections:", ["server", "requests per second", "99th percentile", "memory"])
      Engines.chosen(RailsServer::NAMES.keys - ["builtin_offload"]).each do |engine|
        cells = RailsServer.open(engine, 2 * ROUNDS) do |port, pid|
          samples = Array.new(ROUNDS) { Wrk.run(port, RailsServer::NOTE, 22, 1) }.compact
          [rate(samples), "#{median(samples, 1).round(1)} ms", "#{megabytes(pid)} MiB"] if samples.size == ROUNDS
        end
        row([RailsServer::NAMES.fetch(engine), *(cells || ["fails"])])
      end
    end

    private

    # Pages that Falcon's two processes share count once.
    def megabytes(pid) = Engines.family(pid).sum { |member| File.read("/proc/#{member}/smaps_rollup")[/^Pss:\s*(\d+)/, 1].to_i } / 1024
  end
end
