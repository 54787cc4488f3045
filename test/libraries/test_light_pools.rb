# frozen_string_literal: true

require "active_record"
require "pg"
require_relative "guide"
require_relative "native_helper"
require_relative "servers"

# concurrent-ruby's pools, with the guide's lines that give them light workers.
class TestLightPools < NativeTest
  def self.pooled(name, &)
    compare(name, %w[threads fibers]) do
      Guide.run("concurrent-ruby's pools")
      instance_exec(&)
    end
  end

  pooled "200 tasks wait at once on one native thread" do
    pool = Concurrent::FixedThreadPool.new(200)
    meet = meeting(200)
    futures = Array.new(200) { |index| Concurrent::Promises.future_on(pool) { meet.call.then { [index, Thread.current.class, Thread.current.native_thread_id] } } }
    indexes, classes, native_threads = futures.map(&:value!).transpose
    assert_equal [[*0...200], [Thread::Light], 1], [indexes, classes.uniq, native_threads.uniq.size]
  end

  pooled "a shutdown finishes the queued tasks, whatever others raise" do
    pool = Concurrent::FixedThreadPool.new(5)
    done = Thread::Queue.new
    100.times { |index| pool.post { sleep(0.001) && index.even? ? done << index : raise(KeyError) } }
    pool.shutdown
    assert pool.wait_for_termination
    assert_equal (0...100).step(2).to_a, Array.new(done.size) { done.pop }.sort
  end

  pooled "a kill ends the workers, and runs their ensure blocks" do
    pool = Concurrent::FixedThreadPool.new(5)
    started, ended = Array.new(2) { Thread::Queue.new }
    5.times do |index|
      pool.post do
        started << Thread.current
        sleep
      ensure
        ended << index
      end
    end
    workers = Array.new(5) { started.pop }
    pool.kill
    workers.each(&:join)
    assert_equal [*0...5], Array.new(ended.size) { ended.pop }.sort
  end

  pooled "timers run on light workers" do
    assert_equal Thread::Light, Concurrent::ScheduledTask.execute(0.01) { Thread.current.class }.value!
  end

  pooled "the queries of load_async overlap" do
    ActiveRecord.async_query_executor = :global_thread_pool
    ActiveRecord::Base.establish_connection(@database.url)
    threads = Thread::Queue.new
    model = Class.new(ActiveRecord::Base) { self.table_name = "pg_catalog.pg_am" }.tap(&:first)
    holder = PG.connect(@database.options).tap { |connection| connection.exec("SELECT pg_advisory_lock(#{Process.pid})") }
    ActiveRecord::Base.connection_pool.async_executor.post { threads << Thread.current }
    ActiveRecord::Base.asynchronous_queries_tracker.start_session
    relations = Array.new(3) { |index| model.select("#{index} AS value, pg_advisory_xact_lock_shared(#{Process.pid})::text").limit(1).load_async }
    wait_until { holder.exec("SELECT FROM pg_locks WHERE objid = #{Process.pid} AND NOT granted").ntuples == 3 }
    holder.close
    assert_equal([[0], [1], [2]], relations.map { |relation| relation.map(&:value) })
    assert_instance_of Thread::Light, threads.pop
  end

  private

  def before_fork = @database = PostgresServer.instance
end
