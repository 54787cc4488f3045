# frozen_string_literal: true

require_relative "worker_servers"

class PumaTest < ServerTest
  private

  def start_puma(settings = "")
    @listener = release(TCPServer.new("127.0.0.1", 0))
    start(WorkersOnPuma.new("#{mode}\n#{settings}"))
  end

  def port = @listener.local_address.ip_port

  # Returns once all these requests wait inside the app, with a lambda that lets them go and returns what the app said.
  def hold(count)
    requests = strands(count) { json("/held?port=#{port}") }
    sockets = Array.new(count) { release(@listener.accept) }
    lambda do
      sockets.each_with_index { |socket, index| socket.write(index) && socket.close }
      requests.map(&:value).tap { |answers| assert_equal [*0...count], answers.map { |answer| Integer(answer[:text]) }.sort }
    end
  end
end

{ Single: "workers 0", Clustered: "workers 2\npreload_app! false\nworker_check_interval 1" }.each do |name, mode|
  Object.const_set(:"TestPuma#{name}", Class.new(PumaTest)).class_eval do
    define_method(:mode) { mode }

    server_test "under load each response belongs to its request" do
      start_puma
      clients = strands(150) { |client| app.connect { |http| Array.new(10) { |turn| json("/echo?text=#{client}-#{turn}", http).values_at(:text, :class) } } }
      assert_equal Array.new(150) { |client| Array.new(10) { |turn| ["#{client}-#{turn}", "Thread::Light"] } }, clients.map(&:value)
      refute_match(/warning|error/i, app.output)
    end

    server_test "100 requests wait at once, on one native thread in each process" do
      start_puma
      places = hold(100).call.map { |answer| answer.values_at(:pid, :native) }.uniq
      assert_equal places.uniq(&:first), places
    end

    server_test "a body streams as it is made, while other requests are answered" do
      start_puma
      client = release(app.socket)
      client.write("GET /stream?port=#{port} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
      source = release(@listener.accept)
      3.times do |index|
        source.puts("part #{index}")
        assert_match(/7\r\npart #{index}\n\r\n\z/, client.gets("\n\r\n").then { |text| text.start_with?("HTTP") ? client.gets("\n\r\n") : text })
        assert_equal "beside", json("/echo?text=beside").fetch(:text)
      end
      source.close
      assert_equal "0\r\n\r\n", client.read
    end

    server_test "rack-timeout ends its own requests and spares the others" do
      start_puma
      finish = hold(10)
      assert_equal ["500"] * 10, strands(10) { get("/impatient/held?port=#{port}").code }.map(&:value)
      wait_for_output(/Rack app.*RequestTimeoutError/, 10)
      finish.call
    end

    server_test "SIGTERM lets every request finish" do
      start_puma("raise_exception_on_sigterm false\nshutdown_debug")
      finish = hold(30)
      app.signal(:TERM)
      wait_for_output("Shutdown initiated")
      finish.call
      assert_predicate app.status, :success?, app.output
    end

    server_test "a forced shutdown answers the requests that are stuck" do
      start_puma("raise_exception_on_sigterm false\nforce_shutdown_after 0.1")
      requests = strands(10) { get("/held?port=#{port}").code }
      10.times { release(@listener.accept) }
      app.signal(:TERM)
      assert_equal ["503"] * 10, requests.map(&:value)
      assert_predicate app.status, :success?, app.output
    end
  end
end

class TestPumaClustered
  server_test "a worker gets the scheduler's settings as it boots" do
    start_puma("before_worker_boot do\n#{Guide.code("Puma: light workers", 2)}end")
    assert_equal({ offload_threshold: 0.001 }, json("/settings"))
  end

  server_test "a phased restart finishes the requests under way, and goes on with light workers" do
    old = start_cluster("shutdown_debug")
    finish = hold(30)
    app.signal(:USR1)
    wait_for_output("Shutdown initiated")
    assert_empty finish.call.map { |answer| answer[:pid] } - old
    wait_for_phase(1)
    answers = hold(30).call
    assert_empty answers.map { |answer| answer[:pid] } & old
    assert_equal ["Thread::Light"], answers.map { |answer| answer[:class] }.uniq
  end

  # With either kind of worker, Puma's reactor closes a connection whose first byte has yet to come. So this does without it.
  server_test "a phased restart loses none of the requests that keep coming" do
    start_cluster("queue_requests false")
    restarted = false
    clients = strands(4) do |client|
      (1..4000).take_while do |turn|
        assert_equal "#{client}-#{turn}", json("/echo?text=#{client}-#{turn}").fetch(:text)
        sleep 0.005
        !restarted
      end
    end
    app.signal(:USR1)
    wait_for_phase(1)
    restarted = true
    clients.each(&:join)
  end

  private

  # Returns the IDs of the worker processes.
  def start_cluster(settings)
    start_puma(settings)
    wait_for_phase(0)
    app.output.scan(/\(PID: (\d+)\) booted/).flatten.map(&:to_i)
  end

  def wait_for_phase(phase) = wait_for_output(/booted in .*phase: #{phase}/, 2)
end
