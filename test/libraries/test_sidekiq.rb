# frozen_string_literal: true

require "redis-client"
require_relative "worker_servers"

class SidekiqServer < RubyServer
  DATABASE = 1

  def prepare = @redis = RedisServer.instance

  private

  def environment = { "REDIS_URL" => "#{@redis.url}/#{DATABASE}" }
  def command = [*program("sidekiq", "sidekiq"), "--require", File.join(__dir__, "sidekiq_jobs.rb"), "--environment", "production", "--timeout", "3"]
  def ready? = output.include?("Started")
end

class TestSidekiq < ServerTest
  WORKERS = 200

  server_test "2000 jobs are each done once, on one native thread" do
    start_sidekiq
    push("FailingJob", 10)
    push("BriefJob", 2000)
    wait_until { redis.call("LLEN", "done") >= 2000 && redis.call("ZCARD", "retry") == 10 }
    assert_operator app.native_threads, :<, 20
    stop_sidekiq
    numbers, classes, native_threads = list("done").map(&:split).transpose
    assert_equal [*0...2000], numbers.map(&:to_i).sort
    assert_equal [["Thread::Light"], 1], [classes.uniq, native_threads.uniq.size]
    assert_equal Array.new(10) { |number| "job #{number}" }, redis.call("ZRANGE", "retry", 0, -1).map { |job| JSON.parse(job).fetch("error_message") }.sort
    assert_empty list("queue:default")
  end

  server_test "TTIN shows the stuck jobs, and a forced shutdown puts them back" do
    start_sidekiq
    push("StuckJob", WORKERS + 50)
    wait_until { redis.call("LLEN", "started") == WORKERS }
    app.signal(:TTIN)
    wait_for_output("StuckJob#perform", WORKERS)
    stop_sidekiq
    assert_equal [*0...(WORKERS + 50)], list("queue:default").map { |job| JSON.parse(job).fetch("args").first }.sort
    assert_equal [WORKERS, list("started").sort], [list("started").size, list("ensured").sort]
  end

  private

  attr_reader :redis

  def start_sidekiq
    @redis = release(RedisClient.new(**RedisServer.instance.options, db: SidekiqServer::DATABASE))
    redis.call("FLUSHDB")
    start(SidekiqServer.new)
  end

  def stop_sidekiq
    app.signal(:TERM)
    assert_predicate app.status, :success?, app.output
  end

  def list(name) = redis.call("LRANGE", name, 0, -1)

  def push(type, count)
    jobs = Array.new(count) { |number| JSON.generate(class: type, args: [number], jid: SecureRandom.hex(12), queue: "default", retry: true) }
    redis.call("LPUSH", "queue:default", jobs)
  end
end
