# frozen_string_literal: true

require "open3"

module Bench
  # Load that is as fast as the server answers.
  module Wrk
    # Requests per second, the 99th percentile in ms, and the number of requests.
    def self.run(port, path, connections, seconds, options = [])
      report = Open3.capture2("wrk", "-t1", "-c#{connections}", "-d#{seconds}s", "--timeout", "5s", "--latency", *options, "http://127.0.0.1:#{port}#{path}").first
      requests = report[/(\d+) requests in/, 1].to_f
      return if requests.zero? || report.include?("Non-2xx")

      latency = report[/99%\s+([\d.]+)/, 1].to_f * { "us" => 0.001, "ms" => 1.0 }.fetch(report[/99%\s+[\d.]+(\w+)/, 1].to_s, 1000.0)
      [report[%r{Requests/sec:\s+([\d.]+)}, 1].to_f, latency, requests]
    end
  end
end
