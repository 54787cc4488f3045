# frozen_string_literal: true

require_relative "worker_servers"

# The stripe gem keeps a connection for each thread. Here it talks to a mock, which counts them.
class TestStripe < ServerTest
  CALLERS = 20

  server_test "each light worker holds one connection" do
    workers, connections = call_from(WorkersOnPuma, "threads #{CALLERS}, #{CALLERS}", 50)
    assert_equal [CALLERS, CALLERS], [workers, connections]
  end

  server_test "with a fiber for each request, each opens a connection" do
    assert_equal [CALLERS * 5] * 2, call_from(WorkersOnItsi, "", 5)
  end

  private

  # Returns how many threads the gem saw, and how many connections it opened.
  def call_from(type, settings, turns)
    listener = release(TCPServer.new("127.0.0.1", 0))
    connections = []
    meet = meeting(CALLERS)
    release(Thread.new { loop { Thread.new(listener.accept.tap { |socket| connections << socket }) { |socket| mock(socket, meet) } } }, :kill)
    start(type.new(settings, { "STRIPE_URL" => "http://127.0.0.1:#{listener.local_address.ip_port}" }))
    ids = Array.new(CALLERS) { |caller| Array.new(turns) { |turn| "cus_#{caller}_#{turn}" } }
    answers = strands(CALLERS) { |caller| app.connect { |http| ids[caller].map { |id| json("/customer?id=#{id}", http) } } }.flat_map(&:value)
    assert_equal(ids.flatten, answers.map { |answer| answer[:id] })
    [answers.uniq { |answer| answer[:worker] }.size, connections.size]
  end

  # The callers' first requests wait for each other, so that all the workers are used.
  def mock(socket, meet)
    while (head = socket.gets("\r\n\r\n"))
      id = head[%r{\AGET /v1/customers/(\w+)}, 1]
      meet.call if id.end_with?("_0")
      body = JSON.generate(id:, object: "customer")
      socket.write("HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: #{body.bytesize}\r\n\r\n#{body}")
    end
  ensure
    socket.close
  end
end
