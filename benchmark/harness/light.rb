# frozen_string_literal: true

require_relative "rails_server"
require_relative "section"

module Bench
  # Thread::Light in the place of Thread.
  class Light < Section
    THREADS = %w[light_threads threads mn_threads].freeze

    def rows = %w[puma_busy puma_waiting sidekiq start_join light_memory]

    def run(names)
      puma("A Rails action with two queries, on 16 workers and 32 connections:", "/pair", 16, 32, 1) if names.include?("puma_busy")
      puma("The same with a wait of 50 ms, on 500 workers and connections:", "/pair?wait=0.05", 500, 500, 3) if names.include?("puma_waiting")
      rates("Sidekiq's jobs per second, on 200 workers:", %w[jobs.rb]) if names.include?("sidekiq")
      rates("Threads that another of their kind starts and joins, per second:", %w[workloads.rb start_join 0.3]) if names.include?("start_join")
      memory if names.include?("light_memory")
    end

    private

    def puma(title, path, workers, connections, seconds)
      heading(title, ["server", "requests per second", "99th percentile", "our rate over it", "its percentile over ours"])
      engines = Engines.chosen([*THREADS, "falcon"])
      RailsServer.open_all(engines, 60 + (8 * seconds * ROUNDS), path, workers) do |servers|
        # One more request waits behind those that wrk abandoned, which would else take time from the next server.
        rounds = Array.new(ROUNDS) { servers.transform_values { |port, _| Wrk.run(port, path, connections, seconds).tap { RailsServer.ready?(port) } } }
        ours = rounds.filter_map { |round| round["light_threads"] }
        engines.each do |engine|
          samples = rounds.filter_map { |round| round[engine] }
          cells = [rate(samples), "#{median(samples, 1).round(1)} ms", ratio(median(ours) / median(samples)), ratio(median(samples, 1) / median(ours, 1))]
          row([RailsServer::NAMES.fetch(engine), *(samples.size < ROUNDS ? ["fails"] : cells)])
        end
      end
    end

    def rates(title, arguments)
      heading(title, ["engine", "rate", "our rate over it"])
      samples = interleave(Engines.chosen(THREADS)) { |engine| Engines.figures(engine, arguments, 20) }
      samples.each { |engine, list| row([engine, rate(list), ratio(median(samples.fetch("light_threads", [])) / median(list))]) }
    end

    def memory
      heading("Asked for 100,000 parked light threads:", ["parked", "KiB each", "of which page tables", "still held afterwards"])
      sample = Engines.figures("light_threads", %w[scale.rb 100000], 60)
      row(sample ? [sample.fetch(0).to_i, sample.fetch(1).round(1), sample.fetch(2).round(1), "#{sample.fetch(3).round}%"] : ["fails"])
    end
  end
end
