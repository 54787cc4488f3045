# frozen_string_literal: true

require "active_record"
require "sequel"
require "sqlite3"
require_relative "postgres_helper"

# A member is cancelled inside a transaction: between two statements, or while one waits for the server.
class TestCancelledTransactions < PostgresTest
  class Record < ActiveRecord::Base
    self.abstract_class = true
  end

  class Draft < Record; end

  ENDINGS = { "group cancel" => :cancel.to_proc, "an error" => ->(group) { group.schedule { raise IOError } } }.freeze

  ENDINGS.to_a.product(%i[sleep query]) do |(name, ending), pause|
    test "Active Record rolls back on #{name} in a #{pause}" do
      open_active_record
      cancel_inside(ending, pause) do |wait|
        Draft.transaction { Draft.create!(text: "lost") && wait.call { |sql| Draft.with_connection { _1.execute(sql) } } }
      ensure
        Draft.create!(text: "saved")
      end
      Draft.create!(text: "later")
      assert_equal %w[saved later], texts
    end

    test "Sequel rolls back on #{name} in a #{pause}" do
      db = release(Sequel.postgres(sequel_options), :disconnect)
      cancel_inside(ending, pause) do |wait|
        db.transaction { db[:drafts].insert(text: "lost") && wait.call { |sql| db.run(sql) } }
      ensure
        db.transaction { db[:drafts].insert(text: "saved") }
      end
      db[:drafts].insert(text: "later")
      assert_equal %w[saved later], texts
    end

    test "pg rolls back on #{name} in a #{pause}" do
      connection = connect
      cancel_inside(ending, pause) do |wait|
        connection.transaction { insert(connection, "lost") && wait.call { |sql| connection.exec(sql) } }
      ensure
        connection.transaction { insert(connection, "saved") }
      end
      insert(connection, "later")
      assert_equal [%w[saved later], PG::PQTRANS_IDLE], [texts, connection.transaction_status]
    end
  end

  # The gem's own block form commits. This is the way round that the guide gives.
  test "sqlite3 rolls back in an ensure block" do
    db = release(SQLite3::Database.new(":memory:"))
    db.execute("CREATE TABLE drafts (text)")
    Fiber.group do |group|
      group.schedule do
        db.transaction
        db.execute("INSERT INTO drafts VALUES ('lost')") && sleep
        db.commit
      ensure
        db.rollback if db.transaction_active?
      end
      group.cancel
    end
    assert_equal [[], false], [db.execute("SELECT * FROM drafts"), db.transaction_active?]
  end

  private

  def insert(connection, text) = connection.exec_params("INSERT INTO drafts (text) VALUES ($1)", [text])
  def texts = connect.exec("SELECT text FROM drafts ORDER BY id").column_values(0)
  def sequel_options = { **server.options.slice(:host, :port, :user, :password), database: server.options[:dbname], max_connections: 1 }

  def open_active_record
    Record.establish_connection(adapter: "postgresql", **server.options, pool: 1)
    release(Record, :remove_connection)
  end

  # The block is the member. It gets a lambda that waits, and that yields the SQL if a query is to do so.
  def cancel_inside(ending, pause)
    holder = lock
    holder.exec("SET client_min_messages TO warning; DROP TABLE IF EXISTS drafts; CREATE TABLE drafts (id serial PRIMARY KEY, text text)")
    inside = Thread::Queue.new
    wait = ->(&query) { inside.close && pause == :sleep ? sleep : query.call(blocked(1)) }
    Fiber.group do |group|
      member = group.schedule { yield wait }
      inside.pop
      wait_for_blocked(holder, 1) if pause == :query
      Fiber.schedule { sleep(0) && unlock(holder) }.then { |unlocker| release(unlocker, :join) }
      ending.call(group)
      assert_nil member.value
    end
  rescue IOError
    nil
  end
end
