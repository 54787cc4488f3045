# frozen_string_literal: true

require "active_record"
require "active_support/dependencies"
require_relative "postgres_helper"

class TestActiveRecord < PostgresTest
  class Entry < ActiveRecord::Base; end

  class Current < ActiveSupport::CurrentAttributes
    attribute :user
  end

  compare "ten strands share three connections" do
    open_pool(3)
    holder = lock
    queries = strands(10) { |index| value_of(blocked(index)) }
    wait_for_blocked(holder, 3)
    wait_until { Entry.connection_pool.num_waiting_in_queue == 7 }
    assert_equal({ connections: 3, busy: 3, waiting: 7 }, Entry.connection_pool.stat.slice(:connections, :busy, :waiting))
    unlock(holder)
    assert_equal [*0...10], queries.map(&:value)
  end

  compare "interleaved transactions commit and roll back apart" do
    open_pool(3)
    Entry.with_connection { |connection| connection.create_table(:entries, force: true) { |table| table.integer :number } }
    holder = lock
    writers = strands(9) do |number|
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

  compare "the wait for an exhausted pool times out" do
    open_pool(1, checkout_timeout: SHORT)
    holder = lock
    query = strand { value_of(blocked(1)) }
    wait_for_blocked(holder, 1)
    assert_raises(ActiveRecord::ConnectionTimeoutError) { value_of("SELECT 2") }
    unlock(holder)
    assert_equal [1, 3], [query.value, value_of("SELECT 3")]
  end

  compare "a timeout inside a transaction gives the connection back" do
    open_pool(1)
    value_of("SELECT 0")
    lock
    assert_raises(Timeout::Error) { Timeout.timeout(SHORT) { Entry.transaction { value_of(blocked(1)) } } }
    assert_equal 2, strand { value_of("SELECT 2") }.value
  end

  compare "the pool recovers after a killed server" do
    open_pool(2)
    holder = lock
    queries = strands(2) { |index| assert_raises(ActiveRecord::ConnectionFailed) { value_of(blocked(index)) } }
    wait_for_blocked(holder, 2)
    server.kill
    queries.each(&:join)
    server.start
    assert_equal [*0...6], strands(6) { |index| value_of("SELECT #{index}") }.map(&:value)
  end

  compare "a connection leased by a strand that has ended goes back to the pool" do
    open_pool(1)
    assert_equal [*0...3], Array.new(3) { |index| strand { Entry.lease_connection.select_value("SELECT #{index}") }.value }
  end

  compare "each strand has its own Current attributes" do
    meet = meeting(10)
    users = strands(10) do |index|
      found = Current.user
      Current.user = index
      meet.call
      [found, Current.user]
    end
    assert_equal Array.new(10) { |index| [nil, index] }, users.map(&:value)
  end

  compare "the reload lock waits for every running request" do
    interlock = ActiveSupport::Dependencies::Interlock.new
    events, finish = Array.new(2) { Thread::Queue.new }
    request = strand { interlock.running { (events << :started) && (events << finish.pop) } }
    assert_equal :started, events.pop
    reloader = strand { interlock.unloading { events << :reloaded } }
    assert_nil reloader.join(SHORT)
    finish << :finished
    [request, reloader].each(&:join)
    assert_equal %i[finished reloaded], [events.pop, events.pop]
  end

  private

  def open_pool(size, **)
    ActiveRecord::Base.establish_connection(adapter: "postgresql", **server.options, database: "postgres", pool: size, min_messages: "error", **)
    release(ActiveRecord::Base, :remove_connection)
  end

  def value_of(sql) = Entry.with_connection { |connection| connection.select_value(sql) }
end
