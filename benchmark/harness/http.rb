# frozen_string_literal: true

require "etc"
require "socket"
require_relative "section"
require_relative "wrk"

module Bench
  # The small server of http.rb, under wrk.
  class HTTP < Section
    # Idle connections, and busy ones.
    LOADS = [[0, 10], [990, 10], [0, 1000], [9990, 10], [0, 10_000]].freeze

    def run(_names)
      engines = Engines.chosen(Engines::GENERAL)
      heading("HTTP requests per second; 99th percentile; server CPU per request:", ["connections", *engines, "vs async", "vs best peer"])
      [false, true].product(LOADS) do |closing, load|
        samples = interleave(engines) { |engine| sample(engine, load.fetch(0), load.fetch(1), closing) }
        cells = samples.values.map { |list| list.empty? ? "fails" : "#{rate(list)}; #{median(list, 1).round(1)} ms; #{median(list, 2).round(1)} µs" }
        title = "#{load.fetch(1)} busy, #{load.fetch(0)} idle, #{closing ? "one request each" : "keep-alive"}"
        row([title, *cells, *leads(samples).map { |lead| ratio(lead) }])
      end
    end

    private

    def sample(engine, idle, busy, closing)
      sockets = [] #: Array[TCPSocket]
      Engines.launch(engine, ["http.rb"], 8) do |output, pid|
        port = output.readline.to_i
        # Each makes one request, so that the server is known to hold it.
        (idle + 1).times.each_slice(500) do |slice|
          fresh = slice.map { TCPSocket.new("127.0.0.1", port).tap { |socket| (sockets << socket) && socket.write("GET / HTTP/1.1\r\n\r\n") } }
          fresh.each { |socket| socket.readpartial(100).end_with?("hello") or raise IOError }
        end
        before = cpu_seconds(pid)
        figures = Wrk.run(port, "/", busy, busy > 1000 ? 2 : 1, closing ? ["-H", "Connection: close"] : [])
        figures && [*figures.first(2), (cpu_seconds(pid) - before) * 1e6 / figures.fetch(2)]
      end.tap { sockets.each(&:close) }
    end

    def cpu_seconds(pid) = File.read("/proc/#{pid}/stat").rpartition(")").last.split.values_at(11, 12).sum(&:to_i).fdiv(Etc.sysconf(Etc::SC_CLK_TCK) || 100)
  end
end
