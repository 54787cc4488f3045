# frozen_string_literal: true

# Usage: ruby tls_server.rb PORT PEM_FILE
# A keep-alive HTTPS server on plain threads, in a process that a test can kill. It prints its port, and ends with its input.
#   /meet/N  answers once N such requests are open
#   /silent  prints "silent" and never answers
#   /large   answers with 8 MB
# Any other answer is the client's port, which tells connections apart, and the path.

require "openssl"
require "socket"

pem = File.read(ARGV.fetch(1))
context = OpenSSL::SSL::SSLContext.new
context.add_certificate(OpenSSL::X509::Certificate.new(pem), OpenSSL::PKey.read(pem))
listener = TCPServer.new("127.0.0.1", Integer(ARGV.fetch(0)))
listener.listen(128)
$stdout.sync = true
puts listener.local_address.ip_port

Thread.new { exit!(true) if $stdin.read }
lock = Mutex.new
arrived = 0
everyone = Thread::Queue.new

loop do
  Thread.new(listener.accept) do |socket|
    socket.setsockopt(:TCP, :NODELAY, true)
    tls = OpenSSL::SSL::SSLSocket.new(socket, context).accept
    while (head = tls.gets("\r\n\r\n"))
      path = head.split[1]
      if path.start_with?("/meet/")
        everyone.close if lock.synchronize { arrived += 1 } == Integer(File.basename(path))
        everyone.pop
      elsif path == "/silent"
        $stdout.write("silent\n")
        sleep
      end
      body = path == "/large" ? Random.new(1).bytes(8_000_000) : "#{socket.remote_address.ip_port} #{path}"
      tls.write("HTTP/1.1 200 OK\r\nContent-Length: #{body.bytesize}\r\n\r\n", body)
    end
  rescue OpenSSL::SSL::SSLError, SystemCallError
    next # the client gave up
  ensure
    socket.close
  end
end
