# frozen_string_literal: true

require "net/http"
require_relative "https_helper"

class TestNetHTTP < HTTPSTest
  test "TLS requests overlap, each client on one kept-alive connection" do
    start_server
    clients = fibers(20) { |index| client.start { |http| ["/#{index}", "/meet/20", "/again"].map { |path| http.get(path).body.split } } }
    ports = clients.map.with_index do |fiber, index|
      used, paths = fiber.value.transpose
      assert_equal [["/#{index}", "/meet/20", "/again"], 1], [paths, used.uniq.size]
      used.first
    end
    assert_equal 20, ports.uniq.size
  end

  test "large bodies arrive whole" do
    start_server
    expected = Random.new(1).bytes(8_000_000)
    assert_equal [true] * 3, fibers(3) { client.get("/large").body == expected }.map(&:value)
  end

  test "timeouts end only their own requests" do
    start_server
    patient = Fiber.schedule { client.get("/meet/2").code }
    assert_raises(Net::ReadTimeout) { client(read_timeout: SHORT).get("/silent") }
    assert_raises(Timeout::Error) { Timeout.timeout(SHORT) { client.get("/silent") } }
    assert_equal %w[200 200], [client.get("/meet/2").code, patient.value]
  end

  test "open_timeout ends a handshake that gets no answer" do
    silent = release(TCPServer.new("127.0.0.1", 0))
    attempt = Fiber.schedule { assert_raises(Net::OpenTimeout) { client(silent.local_address.ip_port, open_timeout: 0.5).start } }
    assert_equal "\x16", release(silent.accept).read(1)
    attempt.join
  end

  test "a killed server fails each request, and a kept-alive client reconnects" do
    start_server
    idle = release(client(max_retries: 1).start, :finish)
    assert_equal "/before", idle.get("/before").body.split.last
    requests = fibers(3) { assert_raises(EOFError, Errno::ECONNRESET, OpenSSL::SSL::SSLError) { client.get("/silent") } }
    assert_equal ["silent\n"] * 3, Array.new(3) { @server.gets }
    Process.kill(:KILL, @server.pid)
    @server.close
    requests.each(&:join)
    assert_raises(Errno::ECONNREFUSED) { client.get("/") }
    start_server(@port)
    assert_equal "/after", idle.get("/after").body.split.last
  end

  private

  def client(port = @port, **settings)
    Net::HTTP.new("127.0.0.1", port, nil).tap do |http|
      { use_ssl: true, ca_file: pem_file, max_retries: 0, keep_alive_timeout: TIME_LIMIT, **settings }.each { |name, value| http.send(:"#{name}=", value) }
    end
  end
end
