# frozen_string_literal: true

# Usage: ENGINE=name ruby --yjit http.rb
# A small HTTP server for wrk, with a strand for each connection. Prints its port.
require "socket"
require_relative "engine"

def serve(socket)
  while (request = socket.gets("\r\n\r\n"))
    headers = request.lines(chomp: true).drop(1).to_h { |line| line.split(": ", 2).values_at(0, 1) }
    closing = headers["Connection"] == "close"
    socket.write("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n#{"Connection: close\r\n" if closing}\r\nhello")
    break if closing
  end
rescue SystemCallError
  nil # wrk resets its connections when it ends
ensure
  socket.close
end

Engine.run do
  server = TCPServer.new("127.0.0.1", 0)
  puts server.addr[1]
  loop { server.accept.then { |socket| Engine.spawn { serve(socket) } } }
end
