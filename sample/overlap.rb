# frozen_string_literal: true

# Usage: ruby overlap.rb
# Makes 1,000 plain Net::HTTP requests to a slow server. The clients and the server share one thread.

require "net/http"
require "socket"

module Overlap
  REQUESTS = 1000
  SEQUENTIAL_REQUESTS = 5
  DELAY = 0.2
  DESCRIPTORS = (2 * REQUESTS) + 64 # both ends of each connection

  def self.main
    allow_descriptors
    Fiber.set_scheduler(:builtin)
    listener = TCPServer.new("127.0.0.1", 0)

    each = seconds { SEQUENTIAL_REQUESTS.times { overlap(listener, 1) } } / SEQUENTIAL_REQUESTS
    total = seconds { overlap(listener, REQUESTS) }

    puts "#{REQUESTS} requests that take #{DELAY} s each, on #{Thread.list.size} thread; every response is correct."
    puts format("Overlapped: %<total>6.2f s", total:)
    puts format("Sequential: %<total>6.2f s (extrapolated from %<count>d requests)", total: each * REQUESTS, count: SEQUENTIAL_REQUESTS)
  end

  def self.overlap(listener, count)
    port = listener.local_address.ip_port
    Fiber.group do |group|
      count.times do |id|
        group.schedule { request(port, id) }
        # Accept each before opening the next: macOS and the BSDs reset what exceeds a backlog of 128.
        group.schedule(listener.accept) { |socket| answer(socket) }
      end
    end
  end

  def self.request(port, id)
    body = Net::HTTP.get(URI("http://127.0.0.1:#{port}/#{id}"))
    raise "request #{id} got #{body.inspect}" unless body == "/#{id}"
  end

  # Answers with the request's path, slowly.
  def self.answer(socket)
    path = socket.gets("\r\n\r\n").to_s.split[1].to_s
    sleep DELAY
    socket.write("HTTP/1.1 200 OK\r\nContent-Length: #{path.bytesize}\r\nConnection: close\r\n\r\n#{path}")
  ensure
    socket.close
  end

  def self.allow_descriptors
    soft, hard = Process.getrlimit(:NOFILE)
    abort "This needs #{DESCRIPTORS} descriptors, but the hard limit (ulimit -Hn) is #{hard}." if hard < DESCRIPTORS
    Process.setrlimit(:NOFILE, DESCRIPTORS, hard) if soft < DESCRIPTORS
  end

  def self.seconds
    start = Process.clock_gettime(Process::CLOCK_MONOTONIC)
    yield
    Process.clock_gettime(Process::CLOCK_MONOTONIC) - start
  end
end

Overlap.main
