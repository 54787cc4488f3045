# frozen_string_literal: true

# Usage: ruby http_server.rb [PORT]
# A keep-alive HTTP server on loopback that echoes each request, with a fiber for each connection.
# SIGINT or SIGTERM makes it stop accepting, close idle connections, finish the requests under way, and exit.

require "socket"
require "timeout"

class HTTPServer
  class BadRequest < StandardError; end

  IDLE_TIMEOUT = 60
  REQUEST_TIMEOUT = 10 # also bounds the shutdown
  MAX_HEAD = 16 * 1024
  MAX_BODY = 1024 * 1024

  def initialize(port)
    @listener = TCPServer.new("127.0.0.1", port)
    @stop_reader, @stop_writer = IO.pipe
  end

  def url = "http://#{@listener.local_address.inspect_sockaddr}/"

  # Wakes every fiber in #wait_for. A trap handler may call this.
  def stop = @stop_writer.close

  # Returns after #stop. The open connections go on as members of the group.
  def run(group)
    accept(group) while wait_for(@listener, nil) && !stopping?
  ensure
    @listener.close
  end

  private

  def stopping? = @stop_writer.closed?

  # Returns nil if the timeout or #stop comes before input does.
  def wait_for(io, timeout)
    io if IO.select([io, @stop_reader], nil, nil, timeout)&.first&.include?(io)
  end

  def accept(group)
    socket = @listener.accept_nonblock(exception: false)
    group.schedule { serve(socket) } if socket.is_a?(TCPSocket)
  rescue Errno::EMFILE, Errno::ENFILE, Errno::ECONNABORTED => error
    warn error.message
    sleep 0.1 # until a connection ends and frees a descriptor
  end

  def serve(socket)
    while wait_for(socket, IDLE_TIMEOUT) && !socket.eof?
      keep_alive = Timeout.timeout(REQUEST_TIMEOUT) { exchange(socket) }
      break unless keep_alive
    end
  rescue StandardError => error
    # Left alone, a reset or a timeout would cancel the whole group.
    warn "#{error.class}: #{error.message}"
  ensure
    socket.close
  end

  # Answers one request, and returns whether the connection stays open.
  def exchange(socket)
    head = socket.gets("\r\n\r\n", MAX_HEAD).to_s
    verb, path, version = head.match(%r{\A([A-Z]+) (\S+) HTTP/(1\.[01])\r\n})&.captures
    raise BadRequest unless verb && head.end_with?("\r\n\r\n")

    text = "#{verb} #{path}\n#{read_body(socket, head)}"
    keep_alive = version == "1.1" && !head.match?(/^connection:.*\bclose\b/i) && !stopping?
    socket.write(header("200 OK", text.bytesize, keep_alive), verb == "HEAD" ? "" : text)
    keep_alive
  rescue BadRequest
    socket.write(header("400 Bad Request", 0, false))
    false
  end

  def read_body(socket, head)
    length = head[/^content-length:(.*)/i, 1]&.strip || "0"
    raise BadRequest if head.match?(/^transfer-encoding:/i) || !length.match?(/\A\d+\z/) || length.to_i > MAX_BODY

    body = socket.read(length.to_i).to_s
    raise BadRequest if body.bytesize < length.to_i

    body
  end

  def header(status, length, keep_alive)
    "HTTP/1.1 #{status}\r\nContent-Type: text/plain\r\nContent-Length: #{length}\r\nConnection: #{keep_alive ? "keep-alive" : "close"}\r\n\r\n"
  end
end

port = Integer(ARGV.fetch(0, "8080"), exception: false)
abort "Usage: http_server.rb [PORT]" unless port&.between?(0, 65_535)

Fiber.set_scheduler(:builtin)
server = HTTPServer.new(port)
%w[INT TERM].each { |signal| Signal.trap(signal) { server.stop } }
$stdout.sync = true
puts "Listening on #{server.url}"
Fiber.group do |group|
  server.run(group)
  puts "Finishing open requests"
end
puts "Stopped"
