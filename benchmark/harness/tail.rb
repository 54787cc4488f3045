# frozen_string_literal: true

require "net/http"
require_relative "paced_load"
require_relative "rails_server"
require_relative "section"

module Bench
  # The latency of light requests while something heavy goes on in the same process.
  class Tail < Section
    SECONDS = 1.5
    SERVING = %w[builtin builtin_sliced async_epoll threads mn_threads].freeze

    def rows = %w[computing_connections computing_thread logins]

    def run(names)
      heading("Light requests on #{PacedLoad::LIGHT} connections:", ["beside", "engine", "99th percentile", "heavy work per second"])
      computing("two connections that compute for 200 ms", [], ["/compute"] * 2) if names.include?("computing_connections")
      computing("a computing Ruby thread", ["thread"], []) if names.include?("computing_thread")
      logins if names.include?("logins")
    end

    private

    def computing(title, arguments, heavy_paths)
      Engines.chosen(SERVING).each do |engine|
        samples = Engines.launch(engine, ["computing.rb", *arguments], 15 * ROUNDS) do |output, _|
          port = output.readline.to_i
          latencies = Array.new(ROUNDS) { PacedLoad.new(port, "/", 0.02, heavy_paths).run(SECONDS).fetch(0) }
          speed = Net::HTTP.start("127.0.0.1", port, nil) { |http| http.get("/speed") }.body.to_f
          latencies.map { |latency| [latency, speed] }
        end
        report(title, engine, samples, "steps")
      end
    end

    def logins
      Engines.chosen(RailsServer::NAMES.keys).each do |engine|
        samples = RailsServer.open(engine, 10 * ROUNDS) do |port, _|
          # A call is offloaded only after it has been slow once.
          Net::HTTP.start("127.0.0.1", port, nil) { |http| http.get("/login?password=secret") }
          Array.new(ROUNDS) { PacedLoad.new(port, RailsServer::NOTE, 0.1, ["/login?password=secret"]).run(SECONDS) }
        end
        report("bcrypt logins, in Rails", RailsServer::NAMES.fetch(engine), samples, "logins")
      end
    end

    def report(title, engine, samples, unit)
      row([title, engine, *(samples ? ["#{median(samples).round(1)} ms", "#{short(median(samples, 1))} #{unit}"] : ["fails"])])
    end
  end
end
