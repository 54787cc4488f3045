# frozen_string_literal: true

# Run by test_resolver.rb in a namespace whose resolv.conf names loopback.
# Prints one line for each check.
require "socket"
require "timeout"
require "zlib"

def stop(fiber)
  fiber.kill
  sleep 0 while fiber.alive?
  true
end

# Answers "known.test", "shared.test" and "lost0.test" to "lost9.test" with 127.0.0.1 and denies the rest, but only when let.
class StubDNS
  KNOWN = /\A(\x05known|\x06shared|\x05lost\d)\x04test\x00/n

  def initialize
    @socket = UDPSocket.new.tap { |socket| socket.bind("127.0.0.1", 53) }
    @socket.setsockopt(:SOCKET, :RCVBUF, 1 << 20)
  end

  def asked? = @socket.wait_readable(10)
  def questions = @questions ||= []

  # Takes questions until one matches, and answers none. False if none comes.
  def lose(pattern)
    nil until !asked? || (lost = @socket.recv(512).b.match?(pattern))
    lost || false
  end

  # Questions that match `ignore` get no answer.
  def answer_until(ignore: nil)
    until yield
      next unless @socket.wait_readable(0.005)

      query, sender = @socket.recvfrom(512)
      questions << query.b
      @socket.send(reply(query), 0, sender[3], sender[1]) unless ignore&.match?(query.b)
    end
  end

  private

  def reply(query)
    question = query[12..].b[/\A[^\0]*\0.{4}/mn]
    record = question.match?(KNOWN) && question.end_with?("\x00\x01\x00\x01") ? [0xc00c, 1, 1, 0, 4, 127, 0, 0, 1].pack("n3NnC4") : ""
    flags = question.match?(KNOWN) ? 0x8180 : 0x8183
    query[0, 2] + [flags, 1, record.empty? ? 0 : 1, 0, 0].pack("n5") + question + record
  end
end

def outcome
  yield
rescue SocketError, SystemCallError, Timeout::Error, IO::TimeoutError => error
  error.respond_to?(:error_code) ? [error.class, error.error_code] : error.class
end

$VERBOSE = nil
$stdout.sync = true
# A Timeout just after Socket.tcp has started a thread leaves that to fail, with or without a scheduler.
Thread.report_on_exception = false
dns = StubDNS.new
port = TCPServer.new("127.0.0.1", 0).then { |server| (SERVER = server).addr[1] }
name = "known.test"
calls = {
  getaddrinfo: -> { Addrinfo.getaddrinfo(name, "http", nil, :STREAM).map(&:inspect) },
  tcp: -> { Addrinfo.tcp(name, 80).inspect }, udp: -> { Addrinfo.udp(name, 80).inspect }, ip: -> { Addrinfo.ip(name).inspect },
  new: -> { Addrinfo.new(["AF_INET", 80, name, "127.0.0.1"]).inspect && Addrinfo.ip(name).ip_address },
  tcp_socket: -> { TCPSocket.open(name, port) { |socket| socket.peeraddr[3] } },
  socket_tcp: -> { Socket.tcp(name, port) { |socket| socket.remote_address.ip_address } },
  tcp_server: -> { TCPServer.open(name, 0) { |server| server.addr[3] } },
  getaddress: -> { IPSocket.getaddress(name) }, gethostbyname: -> { TCPSocket.gethostbyname(name) },
  udp_connect: -> { UDPSocket.open { |socket| socket.connect(name, 9) } }, udp_bind: -> { UDPSocket.open { |socket| socket.bind(name, 0) } },
  udp_send: -> { UDPSocket.open { |socket| socket.send("x", 0, name, 9) } },
  socket_getaddrinfo: -> { Socket.getaddrinfo(name, 80) }, socket_gethostbyname: -> { Socket.gethostbyname(name) },
  sockaddr_in: -> { Socket.unpack_sockaddr_in(Socket.sockaddr_in(80, name)) },
  gethostbyaddr: -> { Socket.gethostbyaddr([127, 9, 9, 9].pack("C4")) },
  getnameinfo: -> { Socket.getnameinfo(Socket.sockaddr_in(80, "127.9.9.9")) }, unknown: -> { Addrinfo.ip("unknown.test") }
}

# From another process, since without the scheduler some of these hold the GVL.
expected = IO.popen("-") do |child|
  next $stdout.write(Marshal.dump(calls.transform_values { |call| outcome(&call) })) unless child

  dns.answer_until { child.wait_readable(0) }
  Marshal.load(child.read) # rubocop:disable Security/MarshalLoad
end

Fiber.set_scheduler(:builtin)
Fiber.schedule do
  # The stub is a fiber too, so a lookup that stalled the thread would get no answer.
  calls.each do |label, call|
    seen = nil
    Fiber.schedule { seen = outcome(&call) }
    dns.answer_until { seen }
    puts "#{label}: #{seen == expected[label] ? "same" : "#{seen} instead of #{expected[label]}"}"
  end
  puts "timeouts: #{calls.values.map { |call| outcome { Timeout.timeout(0.02) { call.call } } }.uniq}"
  puts "resolv_timeout: #{[TCPSocket.method(:new), Socket.method(:tcp)].map { |open| outcome { open.call(name, port, resolv_timeout: 0.02) } }}"

  # These are never answered.
  unanswered = /\x04dead|\x00\x00\x1c\x00\x01/n # that name, and any IPv6 address
  dead = Array.new(400) { Fiber.schedule { Addrinfo.ip("dead.test") } }
  connected = 0
  20.times { Fiber.schedule { 20.times { TCPSocket.open(name, port) { connected += 1 } } } }
  Fiber.schedule { 400.times { SERVER.accept.close } }
  dns.answer_until(ignore: unanswered) { connected == 400 }
  puts "beside dead names: #{dead.all?(&:alive?)}"
  dead.each(&:kill)

  # Nothing is answered before all have asked. The first to ask gives up.
  rounds = Array.new(2) do
    answers = []
    dns.questions.clear
    askers = Array.new(51) { Fiber.schedule { answers << Addrinfo.getaddrinfo("shared.test", 81, :INET, :STREAM).first } }
    Fiber.schedule { answers << Addrinfo.getaddrinfo("shared.test", 82, :INET, :STREAM).first }
    askers.first.kill
    dns.answer_until(ignore: unanswered) { answers.size == 51 }
    [dns.questions.grep(/\x06shared/n).size.between?(2, 25), answers.map(&:ip_port).tally.sort, answers.uniq(&:object_id).size]
  end
  puts "shared: #{rounds.uniq}"

  # The resolver would ask again only after this program's time is up.
  find = ->(host) { Fiber.schedule { Addrinfo.getaddrinfo(host, 80, :INET, :STREAM) } }
  connect = ->(host) { Fiber.schedule { TCPSocket.open(host, port) { SERVER.accept.close } } }
  ipv4 = ->(host) { /#{host[/\w+/]}\x04test\x00\x00\x01/n }
  finish = lambda do |fibers, allowed = 0|
    limit = Time.now + 3
    dns.answer_until(ignore: unanswered) { fibers.count(&:alive?) <= allowed || Time.now > limit }
    fibers.count(&:alive?) <= allowed
  end
  { find:, connect: }.each_with_index do |(label, ask), index|
    at_once, later, again = Array.new(3) { |number| "lost#{(index * 3) + number}.test" }

    fibers = Array.new(30) { ask.call(at_once) }
    results = [dns.lose(ipv4.call(at_once)) && finish.call(fibers, 1)]

    fibers += Array.new(2) { ask.call(later) }
    results << (Array.new(2) { dns.lose(ipv4.call(later)) }.all? && sleep(0.15) && finish.call([ask.call(later)]))

    results << 4.times.all? { ask.call(again).then { |fiber| dns.lose(ipv4.call(again)) && stop(fiber) } }
    puts "lost packets, #{label}: #{results}"
    fibers.each(&:kill)
  end

  before = Dir.children("/proc/self/task").size
  1000.times { stop(find.call("dead.again.test")) }
  puts "askers who leave at once: #{Dir.children("/proc/self/task").size - before < 500}"

  lookups = Array.new(200) { |index| Fiber.schedule { Addrinfo.ip("busy#{index}.test") } }
  puts "other work: #{dns.asked? && Zlib.deflate("x" * 1_000_000) && lookups.all?(&:alive?)}"
  lookups.each(&:kill)

  dead = Array.new(600) { |index| Fiber.schedule { Addrinfo.getaddrinfo("dead.n#{index % 300}.test", 80, :INET) } }
  found = []
  ["localhost", name].each { |host| Fiber.schedule { found << Addrinfo.getaddrinfo(host, 80, :INET).first.ip_address } }
  limit = Time.now + 5
  dns.answer_until(ignore: unanswered) { found.size == 2 || Time.now > limit }
  puts "beside many dead names: #{found} #{dead.all?(&:alive?)}"
  dead.each(&:kill)
end
