# frozen_string_literal: true

require_relative "native_helper"

# A call waits in C without the GVL, and has an unblock function.
class TestGRPC < NativeTest
  compare "each caller gets its own answers, streams and errors" do
    stub = connect
    results = strands(4) do |index|
      Array.new(10) do
        error = assert_raises(GRPC::NotFound) { stub.refuse("no #{index}") }
        [stub.echo("yes #{index}"), stub.spell("a#{index}").map { |letter| sleep(0) && letter }, stub.shout(["b#{index}", "c"]).to_a, error.details]
      end.uniq
    end
    assert_equal(Array.new(4) { |index| [["yes #{index}", ["a", index.to_s], ["B#{index}", "C"], "no #{index}"]] }, results.map(&:value))
  end

  compare "calls overlap", OVERLAPPING do
    stub = connect
    assert_equal %w[0/4 1/4 2/4 3/4], strands(4) { |index| stub.meet("#{index}/4") }.map(&:value)
  end

  compare "a deadline, Timeout, raise and kill each end a call" do
    stub = connect
    assert_equal [IOError, :ensure], interrupted(->(thread) { @server.gets && thread.raise(IOError) }) { stub.ignore("") }
    assert_equal [:ensure], interrupted(->(thread) { @server.gets && thread.kill }) { stub.ignore("") }
    strand { assert_raises(Timeout::Error) { Timeout.timeout(SHORT) { stub.ignore("") } } }.join
    strand { assert_raises(GRPC::DeadlineExceeded) { stub.ignore("", deadline: Time.now + SHORT) } }.join
    assert_equal "still works", strand { stub.echo("still works") }.value
  end

  private

  def connect
    @server = release(IO.popen([RbConfig.ruby, File.join(__dir__, "grpc_service.rb")], "r+"))
    require_relative "grpc_service" # only now, since gRPC refuses to work after a fork
    EchoService.rpc_stub_class.new("127.0.0.1:#{Integer(@server.gets)}", :this_channel_is_insecure, channel_args: { "grpc.enable_http_proxy" => 0 })
  end
end
