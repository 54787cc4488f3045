# frozen_string_literal: true

require_relative "helper"

class TestBuiltinSchedulerSocket < BuiltinSchedulerTest
  [true, false].each do |nonblock|
    suffix = "_in_blocking_mode" unless nonblock

    { recv: ->(io) { io.recv(9) }, peek: ->(io) { io.recv(9, Socket::MSG_PEEK) }, recvfrom: ->(io) { io.recvfrom(9).first },
      recvmsg: ->(io) { io.recvmsg.first } }.each do |name, receive|
      define_method("test_#{name}#{suffix}") do
        assert_waits("x") do
          near, far = socket_pair.each { |io| io.nonblock = nonblock }
          [-> { receive.call(near) }, -> { far.send("x", 0) }]
        end
      end
    end

    { send: ->(io) { io.send("x", 0) }, sendmsg: ->(io) { io.sendmsg("x") } }.each do |name, transmit|
      define_method("test_#{name}#{suffix}") do
        assert_waits(1) do
          near, far = socket_pair
          filled = fill(near)
          near.nonblock = nonblock
          [-> { transmit.call(near) }, -> { far.read(filled) }]
        end
      end
    end

    define_method("test_accept_and_connect#{suffix}") do
      assert_waits("x") do
        server = tcp_server
        client = closing(Socket.new(:INET, :STREAM))
        server.nonblock = client.nonblock = nonblock
        [-> { closing(server.accept).read(1) }, -> { client.connect(server.local_address) && client.write("x") }]
      end
    end
  end

  def test_blocking_mode_moves_whole_messages
    assert_like_threads([1_000_000] * 2) do
      near, far = blocking(socket_pair)
      sending = start { near.send("x" * 1_000_000, 0) }
      [far.recv(1_000_000, Socket::MSG_WAITALL).size, sending.value]
    end
  end

  def test_datagrams_and_descriptors
    assert_waits(%w[a b]) do
      socket = closing(UDPSocket.new).tap { |it| it.bind("127.0.0.1", 0) }
      [-> { Array.new(2) { socket.recv(9) } }, -> { %w[a b].each { |text| socket.send(text, 0, "127.0.0.1", socket.addr[1]) } }]
    end
    assert_waits(IO) { socket_pair.then { |near, far| [-> { closing(near.recv_io).class }, -> { far.send_io(pipe.first) }] } }
  end

  def test_acceptors_take_turns
    assert_equal [0, 1, 2, 0, 1, 2], (scheduled do
      server = tcp_server
      served = Thread::Queue.new
      3.times { |index| start { 2.times { closing(server.accept) && (served << index) } } }
      Array.new(6) { closing(TCPSocket.new("127.0.0.1", server.addr[1])) && served.pop }
    end)
  end

  def test_timeouts_and_refusal
    assert_like_threads([IO::TimeoutError, IO::TimeoutError, Errno::ECONNREFUSED, Errno::ECONNREFUSED]) do
      server = tcp_server
      near, = socket_pair
      server.timeout = near.timeout = 0.01
      port = server.addr[1]
      [outcome { server.accept }, outcome { near.recv(1) },
       server.close || outcome { TCPSocket.new("127.0.0.1", port) }, outcome { TCPSocket.new("localhost", port) }]
    end
  end

  def test_always_ready_non_blocking_calls_starve_nothing
    assert_in_fibers(Timeout::Error) do
      near, far = socket_pair
      outcome { Timeout.timeout(0.01) { loop { near.write_nonblock("x") && far.read_nonblock(1) } } }
    end
  end

  def test_lookups_equal_those_of_the_system
    lookups = [
      -> { Addrinfo.getaddrinfo("localhost", "http", nil, :STREAM).map(&:inspect) },
      -> { Addrinfo.getaddrinfo("localhost", 80, :INET, nil, nil, Socket::AI_CANONNAME).map { |it| [it.socktype, it.canonname] } },
      -> { Addrinfo.getaddrinfo(nil, 80, nil, :STREAM, nil, Socket::AI_PASSIVE).map(&:inspect) },
      -> { Addrinfo.ip("fe80::1%1").ip_address }, -> { Addrinfo.ip("127.1").ip_address },
      -> { Socket.getnameinfo(Socket.sockaddr_in(80, "127.0.0.1")) },
      -> { assert_raise(Socket::ResolutionError) { Addrinfo.tcp("localhost", "no-such-service") }.error_code },
      -> { assert_raise(Socket::ResolutionError) { Addrinfo.getaddrinfo("localhost", 80, nil, nil, nil, Socket::AI_NUMERICHOST) }.error_code }
    ]
    assert_equal(lookups.map { |lookup| outcome(&lookup) }, scheduled { lookups.map { |lookup| outcome(&lookup) } })
  end

  def test_numeric_addresses_never_wait
    assert_in_fibers(true) do
      start { Addrinfo.tcp("127.0.0.1", 80).ip_unpack && Addrinfo.ip("::1") && Socket.sockaddr_in(80, "") }.done?
    end
    assert_equal(true, scheduled { start { Addrinfo.tcp("127.0.0.1", "http") && Addrinfo.ip("fe80::1%1") }.done? })
  end

  def test_an_override_of_address_resolve_serves_connections
    server = tcp_server
    scheduler = Fiber::BuiltinScheduler.new
    def scheduler.address_resolve(_name) = ["127.0.0.1"]
    assert_equal server.addr[1], scheduled(scheduler) { closing(TCPSocket.new("service.invalid", server.addr[1])).peeraddr[1] }
  end

  def test_happy_eyeballs_lets_others_run
    server = tcp_server
    assert_equal [false, TCPSocket], (scheduled do
      connecting = start { closing(TCPSocket.new("localhost", server.addr[1], test_mode_settings: { delay: { ipv4: 100 } })) }
      [connecting.done?, connecting.value.class]
    end)
  end

  def test_tls
    require "openssl"
    key = OpenSSL::PKey::EC.generate("prime256v1")
    certificate = OpenSSL::X509::Certificate.new
    certificate.public_key = key
    certificate.not_before = certificate.not_after = Time.now
    context = OpenSSL::SSL::SSLContext.new.tap { |it| it.add_certificate(certificate.sign(key, "SHA256"), key) }
    assert_like_threads(["x\n", Timeout::Error]) do
      near, far = socket_pair
      accepting = start { OpenSSL::SSL::SSLSocket.new(far, context).accept }
      client = OpenSSL::SSL::SSLSocket.new(near).connect
      server = accepting.value
      server.puts("x")
      [client.gets, outcome { Timeout.timeout(0.01) { loop { server.syswrite("x") && client.sysread(1) } } }]
    end
  rescue LoadError
    omit "no OpenSSL"
  end
end
