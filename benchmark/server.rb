# frozen_string_literal: true

require "socket"
require_relative "engine"

# A small HTTP server on loopback, with a strand for each connection.
module Server
  # Prints its port. The block turns a request into the body of its response.
  def self.run(tls_context = nil, &)
    server = TCPServer.new("127.0.0.1", 0)
    puts server.addr[1]
    loop { server.accept.then { |socket| Engine.spawn { tls_context ? serve_tls(socket, tls_context, &) : serve(socket, &) } } }
  end

  def self.serve_tls(socket, context, &)
    socket.setsockopt(:TCP, :NODELAY, true)
    serve(OpenSSL::SSL::SSLSocket.new(socket, context).accept, &)
  rescue OpenSSL::SSL::SSLError, SystemCallError
    nil # a measured client just exits
  ensure
    socket.close
  end

  def self.serve(socket)
    while (request = socket.gets("\r\n\r\n"))
      headers = request.lines(chomp: true).drop(1).to_h { |line| line.split(": ", 2).values_at(0, 1) }
      closing = headers["Connection"] == "close"
      body = yield request
      socket.write("HTTP/1.1 200 OK\r\nContent-Length: #{body.bytesize}\r\n#{"Connection: close\r\n" if closing}\r\n#{body}")
      break if closing
    end
  rescue SystemCallError
    nil # wrk resets its connections when it ends
  ensure
    socket.close
  end
end
