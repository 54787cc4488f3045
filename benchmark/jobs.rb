# frozen_string_literal: true

# Usage: ENGINE=name ruby --yjit jobs.rb
# Prints how many jobs Sidekiq's 200 workers do in a second. Each job waits 5 ms, and makes one call to Redis.
require "sidekiq"
require "sidekiq/component"
require_relative "engine"
require_relative "../test/libraries/servers"

class Job
  include Sidekiq::Job

  DONE = Thread::Queue.new

  def perform(number)
    sleep 0.005
    DONE << number if Sidekiq.redis { |redis| redis.call("INCR", "done") }
  end
end

Sidekiq::Component::Thread = Thread::Light if Engine::NAME == "light_threads"
Sidekiq.configure_embed do |config|
  config.redis = { url: RedisServer.instance.url }
  config.logger.level = :error
  config.concurrency = 200
end.run

rates = [2000, 6000].map do |count| # the first warms up
  start = Engine.now
  Job.perform_bulk(Array.new(count) { |number| [number] })
  abort "wrong result" unless Array.new(count) { Job::DONE.pop }.sort == [*0...count]
  count / (Engine.now - start)
end
$stdout.sync = true
puts rates.last
sleep # The harness ends this process, and Redis with it.
