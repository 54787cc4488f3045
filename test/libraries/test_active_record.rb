# frozen_string_literal: true

require "active_record"
require "pg"
require_relative "servers"

ActiveSupport::IsolatedExecutionState.isolation_level = :fiber

class TestActiveRecord < PostgresTest
  class Entry < ActiveRecord::Base; end

  test "ten fibers share three connections" do
    open_pool(3)
    holder = lock
    queries = fibers(10) { |index| value_of(blocked(index)) }
    wait_for_blocked(holder, 3)
    assert_equal({ connections: 3, busy: 3, waiting: 7 }, Entry.connection_pool.stat.slice(:connections, :busy, :waiting))
    unlock(holder)
    assert_equal [*0...10], queries.map(&:value)
  end

  test "interleaved transactions commit and roll back apart" do
    open_pool(3)
    Entry.with_connection { |connection| connection.create_table(:entries, force: true) { |table| table.integer :number } }
    holder = lock
    writers = fibers(9) do |number|
      Entry.transaction do
        Entry.create!(number:)
        value_of(blocked(number))
        raise ActiveRecord::Rollback if number.odd?
      end
    end
    wait_for_blocked(holder, 3)
    unlock(holder)
    writers.each(&:join)
    assert_equal [0, 2, 4, 6, 8], Entry.order(:number).pluck(:number)
  end

  test "the wait for an exhausted pool times out" do
    open_pool(1, checkout_timeout: SHORT)
    holder = lock
    query = Fiber.schedule { value_of(blocked(1)) }
    wait_for_blocked(holder, 1)
    assert_raises(ActiveRecord::ConnectionTimeoutError) { value_of("SELECT 2") }
    unlock(holder)
    assert_equal [1, 3], [query.value, value_of("SELECT 3")]
  end

  test "a timeout inside a transaction gives the connection back" do
    open_pool(1)
    value_of("SELECT 0")
    lock
    assert_raises(Timeout::Error) { Timeout.timeout(SHORT) { Entry.transaction { value_of(blocked(1)) } } }
    assert_equal 2, Fiber.schedule { value_of("SELECT 2") }.value
  end

  test "the pool recovers after a killed server" do
    open_pool(2)
    holder = lock
    queries = fibers(2) { |index| assert_raises(ActiveRecord::ConnectionFailed) { value_of(blocked(index)) } }
    wait_for_blocked(holder, 2)
    server.kill
    queries.each(&:join)
    server.start
    assert_equal [*0...6], fibers(6) { |index| value_of("SELECT #{index}") }.map(&:value)
  end

  private

  def open_pool(size, **)
    ActiveRecord::Base.establish_connection(adapter: "postgresql", **server.options, database: "postgres", pool: size, min_messages: "error", **)
    release(ActiveRecord::Base, :remove_connection)
  end

  def value_of(sql) = Entry.with_connection { |connection| connection.select_value(sql) }
end
