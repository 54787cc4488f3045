# frozen_string_literal: true

require "sqlite3"
require_relative "native_helper"

# The gem keeps the GVL, so others run only while SQLite is in a callback.
class TestSQLite3 < NativeTest
  def setup = @file = Tempfile.new
  def teardown = @file.close!

  compare "writers wait for each other in the busy handler" do
    holder = connect
    holder.execute_batch("CREATE TABLE counter (value); INSERT INTO counter VALUES (0); BEGIN IMMEDIATE")
    busy = []
    writers = strands(4) do |index|
      database = connect
      database.busy_handler { (busy << index) && sleep(0.001) }
      Array.new(10) { increment(database) }
    end
    wait_until { busy.uniq.size == 4 }
    holder.commit
    assert_equal [*1..40], writers.flat_map(&:value).sort
  end

  compare "functions wait in the middle of a query, and each error reaches its own caller" do
    everyone = meeting(4)
    queries = strands(4) do |index|
      database = connect
      database.define_function("meet") do |number|
        everyone.call
        number.odd? ? raise("from #{number}") : number
      end
      database.get_first_value("SELECT meet(?)", index)
    rescue RuntimeError => error
      error.message
    end
    assert_equal [0, "from 1", 2, "from 3"], queries.map(&:value)
  end

  compare "functions compute in the middle of a query" do
    sums = strands(4) do |index|
      database = connect
      database.define_function("scale") { |number| compute(1000) || (number * index) }
      database.get_first_value("WITH RECURSIVE series(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM series LIMIT 500) SELECT sum(scale(n)) FROM series")
    end
    assert_equal(Array.new(4) { |index| (1..500).sum * index }, sums.map(&:value))
  end

  compare "an error from outside rolls a transaction back" do
    database = connect
    database.execute("CREATE TABLE counter (value)")
    inserted = Thread::Queue.new
    events = interrupted(->(thread) { inserted.pop && thread.raise(IOError) }) do
      database.transaction do
        database.execute("INSERT INTO counter VALUES (1)")
        inserted << true
        sleep
      end
    end
    assert_equal [[IOError, :ensure], []], [events, database.execute("SELECT * FROM counter")]
  end

  private

  def connect
    SQLite3::Database.new(@file.path).tap do |database|
      database.busy_handler_timeout = TIME_LIMIT * 1000
      database.synchronous = "off"
    end
  end

  def increment(database)
    database.transaction(:immediate) do
      value = database.get_first_value("SELECT value FROM counter") + 1
      sleep 0
      database.execute("UPDATE counter SET value = ?", value)
      value
    end
  end
end
