# frozen_string_literal: true

require "sequel"
require_relative "postgres_helper"

class TestSequel < PostgresTest
  compare "ten strands share three connections" do
    db = database(max_connections: 3)
    holder = lock
    queries = strands(10) { |index| db[blocked(index)].single_value }
    wait_for_blocked(holder, 3)
    wait_until { db.pool.num_waiting == 7 }
    assert_waiting({ io: 3, queue: 7 }, queries) if scheduler
    unlock(holder)
    assert_equal [*0...10], queries.map(&:value)
    assert_equal 3, db.pool.size
  end

  compare "each strand has its own transaction" do
    db = database(max_connections: 2)
    db.create_table!(:notes) { String :text }
    inserted, finish = Array.new(2) { Thread::Queue.new }
    writer = strand { db.transaction { (inserted << db[:notes].insert(text: "draft")) && finish.pop } }
    inserted.pop
    assert_equal [false, 0], [db.in_transaction?, db[:notes].count]
    finish.close
    writer.join
    assert_equal ["draft"], db[:notes].select_map(:text)
  end

  compare "the wait for an exhausted pool times out" do
    db = database(max_connections: 1, pool_timeout: SHORT)
    holder = lock
    query = strand { db[blocked(1)].single_value }
    wait_for_blocked(holder, 1)
    assert_raises(Sequel::PoolTimeout) { db.get(2) }
    unlock(holder)
    assert_equal [1, 3], [query.value, db.get(3)]
  end

  compare "the pool recovers after a killed server" do
    db = database(max_connections: 2)
    holder = lock
    queries = strands(2) { |index| assert_raises(Sequel::DatabaseDisconnectError) { db[blocked(index)].single_value } }
    wait_for_blocked(holder, 2)
    server.kill
    queries.each(&:join)
    server.start
    assert_equal [*0...6], strands(6) { |index| db.get(index) }.map(&:value)
  end

  private

  def database(**)
    release(Sequel.postgres(**server.options, database: "postgres", keep_reference: false, notice_receiver: proc {}, **), :disconnect)
  end
end
