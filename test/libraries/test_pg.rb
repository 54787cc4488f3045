# frozen_string_literal: true

require_relative "postgres_helper"

class TestPG < PostgresTest
  test "queries overlap" do
    holder = lock
    queries = fibers(20) { |index| connect.exec(blocked(index)).getvalue(0, 0).to_i }
    wait_for_blocked(holder, 20)
    assert_waiting({ io: 20 }, queries)
    unlock(holder)
    assert_equal [*0...20], queries.map(&:value)
  end

  test "values larger than the socket buffers arrive whole" do
    texts = Array.new(3) { SecureRandom.hex(4_000_000) }
    echoes = fibers(3) { |index| connect.exec_params("SELECT $1::text", [texts[index]]).getvalue(0, 0) == texts[index] }
    assert_equal [true] * 3, echoes.map(&:value)
  end

  test "a notification wakes a listener" do
    listener = connect
    listener.exec("LISTEN news")
    assert_nil listener.wait_for_notify(SHORT)
    waiter = Fiber.schedule { listener.wait_for_notify { |_channel, _pid, payload| break payload } }
    connect.exec("NOTIFY news, 'hello'")
    assert_equal "hello", waiter.value
  end

  test "a query that timed out can be cancelled, and its connection used again" do
    holder = lock
    connection = connect
    assert_raises(Timeout::Error) { Timeout.timeout(SHORT) { connection.exec(blocked(1)) } }
    wait_for_blocked(holder, 1)
    connection.cancel
    assert_raises(PG::QueryCanceled) { connection.get_last_result }
    assert_equal [["2"]], connection.exec("SELECT 2").values
  end

  test "connect_timeout ends the wait for a silent server" do
    silent = release(TCPServer.new(Server::HOST, 0))
    attempt = Fiber.schedule { assert_raises(PG::ConnectionBad) { PG.connect(host: Server::HOST, port: silent.local_address.ip_port, connect_timeout: 1) } }
    release(silent.accept)
    assert_predicate attempt, :alive?
    assert_match(/timeout expired/, attempt.value.message)
  end

  test "a killed server fails each query, and the connections recover" do
    holder = lock
    connections = Array.new(3) { connect.tap { |connection| connection.set_notice_processor { nil } } }
    queries = fibers(3) { |index| assert_raises(PG::ConnectionBad) { connections[index].exec(blocked(index)) } }
    wait_for_blocked(holder, 3)
    server.kill
    queries.each(&:join)
    server.start
    assert_equal %w[0 1 2], fibers(3) { |index| connections[index].reset.exec("SELECT #{index}").getvalue(0, 0) }.map(&:value)
  end
end
