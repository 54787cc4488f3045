# frozen_string_literal: true

require "bigdecimal" # trilogy requires it from C, past RubyGems
require "trilogy"
require_relative "native_helper"
require_relative "servers"

class TestTrilogy < NativeTest
  compare "queries overlap" do
    holder = lock
    queries = strands(10) { |index| connect.then { |client| client.query(blocked(index)).rows.tap { unlock(client) } } }
    wait_for_blocked(holder, 10)
    unlock(holder)
    assert_equal(Array.new(10) { |index| [[index, 1]] }, queries.map(&:value))
  end

  compare "values larger than the socket buffers arrive whole" do
    texts = Array.new(3) { SecureRandom.hex(2_000_000) }
    echoes = strands(3) { |index| connect.query("SELECT '#{texts[index]}'").rows == [[texts[index]]] }
    assert_equal [true] * 3, echoes.map(&:value)
  end

  compare "each error reaches its own caller" do
    errors = strands(4) do |index|
      client = connect
      Array.new(50) { assert_raises(Trilogy::ProtocolError) { client.query("SELECT column_#{index}") }.message[/column_\d/] }.uniq
    end
    assert_equal(Array.new(4) { |index| ["column_#{index}"] }, errors.map(&:value))
  end

  compare "a timeout closes only its own connection" do
    holder = lock
    patient = strand { connect.query(blocked(1)).rows }
    own = connect(read_timeout: SHORT)
    outer = connect
    [strand { assert_raises(Trilogy::TimeoutError) { own.query(blocked(2)) } },
     strand { assert_raises(Timeout::Error) { Timeout.timeout(SHORT) { outer.query(blocked(3)) } } }].each(&:join)
    [own, outer].each { |client| assert_raises(Trilogy::ConnectionError) { client.query("SELECT 1") } }
    unlock(holder)
    assert_equal [[1, 1]], patient.value
  end

  compare "a second caller of a busy connection is refused" do
    holder = lock
    client = connect
    first = strand { client.query(blocked(1)).rows }
    wait_for_blocked(holder, 1)
    strand { assert_raises(Trilogy::SynchronizationError) { client.query("SELECT 2") } }.join
    unlock(holder)
    assert_equal [[1, 1]], first.value
  end

  private

  def before_fork = @server = MariaDBServer.instance
  def connect(**options) = release(Trilogy.new(@server.options.merge(options)))

  # Returns a connection that holds a new lock, for which queries made of #blocked wait.
  def lock
    @key = SecureRandom.hex
    connect.tap { |holder| holder.query(blocked(0)) }
  end

  def unlock(holder) = holder.query("SELECT RELEASE_LOCK('#{@key}')")
  def blocked(value) = "SELECT #{Integer(value)}, GET_LOCK('#{@key}', #{TIME_LIMIT})"

  def wait_for_blocked(holder, count)
    wait_until { holder.query("SELECT id FROM information_schema.processlist WHERE state = 'User lock' AND info LIKE '%#{@key}%'").count == count }
  end
end
