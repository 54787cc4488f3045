# frozen_string_literal: true

require "socket"

module Bench
  # Light requests on a timetable, beside connections that ask for heavy work without a pause.
  #
  # A client that only times the requests which it sent sees one slow request in a stall, among thousands of fast ones.
  # Here latency counts from when a request was due, and those that fell due in a stall count as answered at its end.
  class PacedLoad
    LIGHT = 22

    class Connection
      attr_reader :socket
      attr_accessor :due

      def initialize(port, path, due)
        @socket = TCPSocket.new("127.0.0.1", port)
        @request = "GET #{path} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"
        @due = due
        @response = nil
      end

      def waiting? = !@response.nil?

      def ask
        @response = +""
        socket.write(@request)
      end

      # Reads what has come, and returns whether that completes the response.
      def answered?
        response = (@response || +"") << socket.readpartial(65_536)
        head, gap, body = response.partition("\r\n\r\n")
        return false if gap.empty?
        raise IOError, head unless head.start_with?("HTTP/1.1 200")

        length = head[/^content-length: *(\d+)/i, 1]
        @response = nil if length ? body.bytesize >= length.to_i : body.end_with?("0\r\n\r\n")
        !waiting?
      end
    end

    # Each light connection has a request due every `interval` seconds.
    def initialize(port, path, interval, heavy_paths)
      @interval = interval
      @light = Array.new(LIGHT) { |index| Connection.new(port, path, interval * index / LIGHT) }
      @heavy = heavy_paths.map { |heavy_path| Connection.new(port, heavy_path, 0.0) }
      @latencies = []
      @heavy_ends = []
      @start = 0.0
    end

    # The 99th percentile of the light requests in ms, and heavy requests per second.
    def run(seconds)
      connections = @light + @heavy
      # The server must have accepted them all before it is busy.
      @light.each { |connection| connection.ask && (nil until connection.answered?) }
      @start = now
      step(connections, seconds) while connections.any? { |connection| connection.due < seconds }
      [@latencies.sort.fetch(@latencies.size * 99 / 100) * 1000, @heavy_ends.size / (@heavy_ends.last || 1.0)]
    ensure
      (@light + @heavy).each { |connection| connection.socket.close }
    end

    private

    def now = Process.clock_gettime(Process::CLOCK_MONOTONIC) - @start

    def step(connections, seconds)
      idle = connections.reject { |connection| connection.waiting? || connection.due >= seconds }
      idle.each { |connection| connection.ask if connection.due <= now }
      waiting = connections.select(&:waiting?)
      timeout = (idle - waiting).map(&:due).min&.then { |due| (due - now).clamp(0.0, 1.0) }
      readable = IO.select(waiting.map(&:socket), nil, nil, timeout)&.first or return # steep:ignore ArgumentTypeMismatch
      waiting.each { |connection| record(connection, seconds) if readable.include?(connection.socket) && connection.answered? }
    end

    def record(connection, seconds)
      time = now
      return @heavy_ends << (connection.due = time) if @heavy.include?(connection)

      while connection.due <= time && connection.due < seconds
        @latencies << (time - connection.due)
        connection.due += @interval
      end
    end
  end
end
