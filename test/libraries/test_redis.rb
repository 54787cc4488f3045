# frozen_string_literal: true

require "connection_pool"
require "redis-client"
require_relative "helper"
require_relative "servers"

class TestRedis < LibraryTest
  def setup = @server = RedisServer.instance

  test "blocking pops overlap" do
    pops = fibers(50) { |index| pop(connect, "list#{index}") }
    client = connect
    wait_for_blocked(client, 50)
    assert_waiting({ io: 50 }, pops)
    49.downto(0) { |index| client.call("RPUSH", "list#{index}", index) }
    assert_equal (0...50).map(&:to_s), pops.map(&:value)
  end

  test "each subscriber gets every message in order" do
    readers = Array.new(5) { subscribe("news") }.map { |subscription| Fiber.schedule { Array.new(100) { subscription.next_event.last } } }
    client = connect
    assert_equal [5] * 100, Array.new(100) { |number| client.call("PUBLISH", "news", number) }
    assert_equal [(0...100).map(&:to_s)] * 5, readers.map(&:value)
  end

  test "ten fibers share three pooled connections" do
    pool = pool(size: 3, timeout: TIME_LIMIT)
    pops = fibers(10) { |index| pool.with { |client| [pop(client, "pooled#{index}"), client.call("CLIENT", "ID")] } }
    client = connect
    wait_for_blocked(client, 3)
    assert_waiting({ io: 3, condition: 7 }, pops)
    10.times { |index| client.call("RPUSH", "pooled#{index}", index) }
    values, ids = pops.map(&:value).transpose
    assert_equal [(0...10).map(&:to_s), 3], [values, ids.uniq.size]
  end

  test "the wait for an exhausted pool times out" do
    pool = pool(size: 1, timeout: SHORT)
    holder = Fiber.schedule { pool.with { |client| pop(client, "held") } }
    assert_raises(ConnectionPool::TimeoutError) { pool.checkout }
    connect.call("RPUSH", "held", "done")
    assert_equal %w[done PONG], [holder.value, pool.with { |client| client.call("PING") }]
  end

  test "timeouts leave the client usable" do
    client = connect
    client.read_timeout = SHORT
    assert_raises(RedisClient::ReadTimeoutError) { client.call("BLPOP", "empty", 0) }
    client.read_timeout = TIME_LIMIT
    assert_equal "first", client.call("ECHO", "first")
    assert_raises(Timeout::Error) { Timeout.timeout(SHORT) { pop(client, "empty") } }
    assert_equal "second", client.call("ECHO", "second")
  end

  test "a killed server fails each wait, and the pool recovers" do
    pool = pool(size: 3, timeout: TIME_LIMIT)
    subscription = subscribe("news")
    waits = fibers(3) { assert_raises(RedisClient::ConnectionError) { pool.with { |client| pop(client, "empty") } } }
    waits << Fiber.schedule { assert_raises(RedisClient::ConnectionError) { subscription.next_event } }
    wait_for_blocked(connect, 3)
    server.kill
    waits.each(&:join)
    server.start
    assert_equal [*1..9], fibers(9) { pool.with { |client| client.call("INCR", "count") } }.map(&:value).sort
  end

  private

  attr_reader :server

  def connect = release(RedisClient.new(**server.options, timeout: TIME_LIMIT))
  def pool(**) = ConnectionPool.new(**) { connect }
  def pop(client, key) = client.blocking_call(false, "BLPOP", key, 0).last

  def subscribe(channel)
    release(connect.pubsub).tap do |subscription|
      subscription.call("SUBSCRIBE", channel)
      assert_equal ["subscribe", channel, 1], subscription.next_event
    end
  end

  def wait_for_blocked(client, count)
    wait_until { client.call("INFO", "clients")[/^blocked_clients:(\d+)/, 1].to_i == count }
  end
end
